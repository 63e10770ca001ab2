"""One run of a windowed model: which windows it builds, what a failure means, and what is reported.

`WindowOrder` says when each window is tried, `WindowWriter` writes it, and `WindowRecorder` records it.
"""

import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipelines.core.builder import Builder, Built, RunContext
from pipelines.core.cancellation import is_cancelled, stop_if_cancelled
from pipelines.core.engine import Claim
from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Check, Node
from pipelines.core.observation import Cause, Reason
from pipelines.core.records import MODEL_HOOKS
from pipelines.core.report import CheckResult
from pipelines.core.window_plan import WindowRecord, WindowState
from pipelines.core.windows import Batch
from pipelines.execution.changed_windows import ChangedWindows
from pipelines.execution.outcomes import Outcomes
from pipelines.execution.publish_checks import PublishChecks, Rejected
from pipelines.execution.source_readings import StepReading
from pipelines.execution.window_order import WindowOrder
from pipelines.execution.window_records import WindowRecorder
from pipelines.execution.window_write import Shrunk, WindowWriter
from pipelines.state.windows import ModelWindows


class WindowedBuild:
    """Each window is written, checked, published and recorded by itself."""

    def __init__(
        self,
        run: RunContext,
        outcomes: Outcomes,
        builder: Builder,
        node: Node,
        claim: Claim,
        reading: StepReading,
        own_checks: Sequence[Check],
    ) -> None:
        self._run = run
        self._outcomes = outcomes
        self._observed = outcomes.observed
        self._builder = builder
        self._node = node
        self._reading = reading
        self._windows = windows = ModelWindows(run, outcomes.observed, node)
        self._windowing, self._survey = windows.windowing, windows.survey
        self._recorder = recorder = WindowRecorder(run, outcomes, builder, reading, windows)
        self._checks = checks = PublishChecks(run, builder, node, own_checks)
        self._writer = WindowWriter(run, outcomes, builder, node, claim, reading, windows, recorder, checks)
        self._is_only_one_due = self._has_baseline = False

    def run(self, reason: Reason, threads: threading.Semaphore) -> None:
        """Raises if any window has failed, once the others are built."""
        node, windows, started = self._node, self._windows, time.monotonic()
        numbers = windows.to_build(reason.cause)
        if windows.asked and (done := len(windows.asked) - len(numbers)):
            self._run.log(f"{node.key}: going on with a backfill that had built {done:,} windows.")
        self._is_only_one_due = len(numbers) == 1 and len(self._survey.due()) <= 1
        changed = ChangedWindows(self._run, self._observed, node)
        self._writer.planned.update(numbers)
        self._recorder.begin(has_work=bool(numbers))
        # A window that lost its rows to a crash is not due if its input has expired since.
        if any(record.unsure for record in self._survey.records.values()):
            self._recorder.has_completed = self._builder.complete_write(node)
        self._outcomes.listener.windows_planned(node, len(numbers))
        order = WindowOrder(
            self._windowing,
            self._survey,
            numbers,
            self._builder.one_connection,
            is_backfill=bool(windows.backfill),
        )
        with self._checks:
            if numbers:
                self._checks.open_other_projects()
            if windows.refreshes:
                self._refresh()
            elif numbers:
                at_once = self._builder.windows_at_once(node) if self._windowing.is_independent else 1
                order.run(self._build_window, at_once, threads, self._take_displaced)
            else:
                self._create_if_missing()
        self._recorder.end(is_adoption=reason.cause is Cause.UNVERIFIED)
        if self._recorder.has_built and not order.problems:
            written = self._writer.written
            self._outcomes.changed_ranges |= changed.by_transfer(() if windows.refreshes else written)
            self._report_build(len(written), time.monotonic() - started)
        elif self._writer.last:
            self._outcomes.listener.windows_built(node, self._writer.last)
        self._report_failures(order)
        self._report_state()
        order.raise_if_failed()
        self._finish()

    def _create_if_missing(self) -> None:
        if self._node.key in self._observed.missing:
            self._writer.write(self._windowing.nothing(), ())

    def _refresh(self) -> None:
        """Readers keep the old table until all of the new one is there, where the engine allows."""
        try:
            self._writer.write(self._windowing.whole(self._windows.now), self._survey.numbers)
        except PipelinesError as error:
            is_rejected = isinstance(error, Rejected)
            if is_rejected or not (self._node.in_batches or is_cancelled()):
                self._outcomes.recorder.put(self._node, self._recorder.before)
            self._outcomes.record_rejection(self._checks.results if is_rejected else ())
            raise

    def _build_window(self, number: int, is_first: bool, is_last: bool) -> bool:
        """Returns whether it was written."""
        was_unsure = self._survey.is_built(number) and self._survey.records[number].unsure
        # A sync finishes a window that a killed backfill had begun.
        is_backfill = self._windows.backfill or (was_unsure and self._windows.state.backfill)
        replaces = bool(is_backfill) or not self._windowing.is_microbatch
        batch = Batch([self._windowing.window(number)], is_first, is_last, replaces)
        is_marked = self._survey.is_built(number) and not self._recorder.is_atomic
        unmarked = {"unsure": was_unsure} if is_marked else {}  # for when nothing has been written
        if is_marked:
            self._amend(number, unsure=True)
        try:
            try:
                self._writer.write(batch, [number])
            except Rejected as rejected:
                if not self._was_failing_anyway(rejected):
                    raise
                self._writer.write(batch, [number])
        except Shrunk as shrunk:
            self._amend(number, expired=shrunk.is_expired, **unmarked)
            return False
        except PipelinesError as error:
            stop_if_cancelled()
            failed = {"failed": self._survey.inputs_hash(number), "failed_at": time.time()}
            self._amend(number, **failed, **(unmarked if isinstance(error, Rejected) else {}))
            raise
        return True

    def _amend(self, number: int, **changes: Any) -> None:
        with self._writer.turn:
            record = self._survey.records.get(number) or WindowRecord(self._windows.state.series)
            self._recorder.store({number: record._replace(**changes)})

    def _take_displaced(self) -> list[int]:
        """Those outside a backfill's range are left for the next run."""
        displaced, asked = sorted(self._writer.displaced), self._windows.asked
        self._writer.displaced.clear()
        if asked is None:
            return [number for number in displaced if self._survey.is_due(number)]
        return [
            number for number in self._survey.left_of(asked, self._windows.backfill) if number in displaced
        ]

    def _was_failing_anyway(self, rejected: Rejected) -> bool:
        """A check may fail until all the windows are built, so a window need only not make it worse."""
        with self._writer.turn:
            errors = [result for result in rejected.results if result.is_error]
            records = [self._observed.record(result.check) for result in errors]
            has_passed = all(record.version and not record.failures for record in records)
            if any(result.verdict.errored for result in errors) or (self._is_only_one_due and has_passed):
                return False
            if not self._has_baseline:
                self._create_if_missing()
                self._checks.tolerate_present_failures()
                self._has_baseline = True
            return all(map(self._checks.tolerates, errors))

    def _report_build(self, count: int, seconds: float) -> None:
        """The last window's checks are the model's, as they ran on its whole table."""
        node, outcomes, last = self._node, self._outcomes, self._writer.last
        results, built = (self._checks.results, last) if last else ([], Built())
        outcomes.checked_signals.after_publishing(node, [result.check for result in results])
        outcomes.report_build(
            node, replace(built, metadata={**built.metadata, "windows": count}, seconds=seconds)
        )
        for result in results:
            outcomes.record_check(result, self._reading.observed.inputs(result.check))

    def _report_failures(self, order: WindowOrder) -> None:
        """A check's result is that for the first window that was rejected."""
        first: dict[Check, CheckResult] = {}
        for number, problem in sorted(order.problems.items()):
            self._outcomes.listener.window_failed(self._node, number)
            for result in problem.results if isinstance(problem, Rejected) else ():
                first.setdefault(result.check, result)
        self._outcomes.record_rejection(first.values())

    def _report_state(self) -> None:
        node, windows, survey = self._node, self._windows, self._survey
        before, state = windows.before, WindowState.of(self._observed.record(node).windows)
        if (state.flags, state.undated) != (before.flags, before.undated):
            for note in replace(state, backfill=()).notes(node.key, self._windowing):
                self._run.log(f"Note: {node.key}: {note}.")
        if windows.asked is None:
            built = {n for n, record in survey.records.items() if record.code and n in survey.numbers}
        else:
            built = set(windows.asked).difference(survey.left_of(windows.asked, windows.backfill))
        self._outcomes.listener.windows_surveyed(node, before, state, built)

    def _finish(self) -> None:
        record = self._observed.record(self._node)
        if MODEL_HOOKS in record.hooks:
            self._builder.finish(self._node, record.detail, with_hooks=True)
            self._outcomes.record_passed_hooks(self._node, MODEL_HOOKS)
        elif not self._recorder.has_built:
            self._builder.finish(self._node, record.detail, with_hooks=False)
