"""Builds a windowed model. Each window is written, checked, published and recorded by itself."""

import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from pipelines.core.builder import Attempt, Builder, Built, RunContext
from pipelines.core.cancellation import is_cancelled, stop_if_cancelled
from pipelines.core.engine import Claim
from pipelines.core.errors import PipelinesError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Check, Node, Relation
from pipelines.core.implicit import InputKind, input_named, repeated_version
from pipelines.core.observation import Cause, Reason
from pipelines.core.records import MODEL_HOOKS, PROJECT_HOOKS, Record
from pipelines.core.report import CheckResult
from pipelines.core.window_plan import WindowRecord, WindowState
from pipelines.core.windows import Batch
from pipelines.execution.outcomes import Outcomes
from pipelines.execution.publish_checks import PublishChecks, Rejected
from pipelines.execution.source_readings import StepReading
from pipelines.execution.window_order import WindowOrder
from pipelines.sql.tokens import Token
from pipelines.state.implicit import StepInputs
from pipelines.state.windows import ModelWindows, new_id

_ONLY_READ = ("CREATE", "SELECT", "WITH")  # as far as the model's own table goes


class _Shrunk(PipelinesError):
    """An input lost rows while their window was being restated."""


class WindowedBuild:
    """One run of one model. Windows may be computed side by side, and are written one at a time."""

    def __init__(
        self,
        run: RunContext,
        outcomes: Outcomes,
        builder: Builder,
        node: Node,
        claim: Claim,
        reading: StepReading,
    ) -> None:
        assert node.windows
        self._run = run
        self._outcomes = outcomes
        self._builder = builder
        self._node = node
        self._claim = claim
        self._reading = reading
        self._windowing = windowing = node.windows
        self._observed = observed = outcomes.observed
        self._before = before = observed.record(node)
        self._is_atomic = builder.is_atomic(node)
        wanted = (
            before.creating or run.refreshes(node)
            if windowing.full_refresh is None
            else windowing.full_refresh
        )
        self._refreshes = wanted and node.key not in observed.missing and not run.span
        is_estimated = any(
            key in observed.estimated or observed.record(observed.graph.nodes[key]).estimated
            for key in observed.graph.through_views(node.deps)
        )
        self._windows = ModelWindows(
            run.workspace,
            run.names,
            observed,
            node,
            anew=self._refreshes,
            may_be_quick=observed.is_quick and is_estimated,
        )
        self._survey = self._windows.survey
        self._inputs = StepInputs(run.workspace, run.names, observed, node)
        self._read = reading.observed.inputs(node)
        self._asked = (
            windowing.within(run.span, self._windows.now) if run.span and node.key in run.selected else None
        )
        self._backfill = ""
        self._writing = threading.RLock()
        self._rejections: list[CheckResult] = []
        self._has_built = self._is_new_data = self._has_baseline = False
        self._last: Built | None = None  # it is reported with the model's own build

    def run(self, reason: Reason, own_checks: Sequence[Check], threads: threading.Semaphore) -> None:
        """Raises if any window has failed, once the others are built."""
        node, outcomes, started = self._node, self._outcomes, time.monotonic()
        numbers = self._choose(reason)
        self._inputs.begin()
        if self._windows.unstored or self._backfill or not self._is_atomic:
            self._begin(has_work=bool(numbers))
        outcomes.listener.windows_planned(node, len(numbers))
        order = WindowOrder(self._windowing, self._survey, numbers, is_backfill=bool(self._backfill))
        with PublishChecks(self._run, self._builder, node, own_checks) as checks:
            self._checks, self._is_alone = checks, len(numbers) == 1 and len(self._survey.due()) <= 1
            if numbers:
                checks.open_other_projects()
            if self._refreshes:
                self._refresh()
            elif numbers:
                at_once = self._builder.windows_at_once(node) if self._windowing.is_independent else 1
                order.run(self._build_window, at_once, threads)
            elif node.key in self._observed.missing:
                self._write(self._windowing.nothing(), ())
        self._end(is_adoption=reason.cause is Cause.UNVERIFIED)
        if self._has_built and not order.problems:
            results, last = checks.results if self._last else [], self._last or Built()
            outcomes.checked_signals.after_publishing(node, [result.check for result in results])
            metadata = {**last.metadata, "windows": len(numbers)}
            outcomes.report_build(node, replace(last, metadata=metadata, seconds=time.monotonic() - started))
            for result in results:
                outcomes.record_check(result, self._reading.observed.inputs(result.check))
        elif self._last:
            outcomes.listener.windows_built(node, self._last)
        outcomes.record_rejection({result.check: result for result in reversed(self._rejections)}.values())
        self._report_state()
        order.raise_if_failed()
        if MODEL_HOOKS in self._observed.record(node).hooks:
            self._finish(self._observed.record(node).detail)
        elif not self._has_built:
            self._builder.finish(node, self._before.detail, with_hooks=False)

    def _choose(self, reason: Reason) -> list[int]:
        survey, windows = self._survey, self._windows
        if self._asked is not None:
            limits, unfinished = [self._asked.start, self._asked.stop], windows.state.backfill
            # A range with no end reaches further each day, and is still the same backfill.
            is_same = bool(unfinished) and unfinished[1] == limits[0]
            self._backfill = unfinished[0] if is_same else new_id()
            windows.state = replace(windows.state, backfill=[self._backfill, *limits] if self._asked else ())
            numbers = survey.left_of(self._asked, self._backfill)
            if done := len(self._asked) - len(numbers):
                self._run.log(f"{self._node.key}: going on with a backfill that had built {done:,} windows.")
            return numbers
        if reason.cause is Cause.REQUESTED:
            survey.forced.update(survey.recent or survey.numbers[-1:])
        return [] if reason.cause is Cause.UNVERIFIED else survey.due()

    def _begin(self, *, has_work: bool) -> None:
        """Stores what the windows' records rest on. Without transactions, marks the model as building."""
        before = self._before
        mark = replace(
            before, windows=replace(self._windows.state, due=True, unsure=bool(self._survey.forced)).stored
        )
        if has_work and not self._is_atomic:
            mark = replace(mark, building=True, creating=self._refreshes and self._node.in_batches)
        self._outcomes.recorder.write({self._node: mark}, self._windows.parts(self._windows.unstored))
        self._outcomes.recorder.put(self._node, mark, is_stored=True)

    def _refresh(self) -> None:
        """Readers keep the old table until all of the new one is there, where the engine allows."""
        try:
            self._write(self._windowing.whole(self._windows.now), self._survey.numbers)
        except PipelinesError as error:
            is_rejected = isinstance(error, Rejected)
            if is_rejected or not (self._node.in_batches or is_cancelled()):
                self._outcomes.recorder.put(self._node, self._before)
            self._outcomes.record_rejection(self._checks.results if is_rejected else ())
            raise

    def _build_window(self, number: int, is_first: bool, is_last: bool) -> bool:
        replaces = bool(self._backfill) or not self._windowing.is_microbatch
        batch = Batch([self._windowing.window(number)], is_first, is_last, replaces)
        before = self._survey.records.get(number) or WindowRecord(self._windows.state.series)
        if before.code and not self._is_atomic:
            self._store({number: before._replace(unsure=True)})
        try:
            try:
                self._write(batch, [number])
            except Rejected as rejected:
                if not self._was_failing_anyway(rejected):
                    raise
                self._write(batch, [number])
        except _Shrunk:
            self._store({number: before})
            return False
        except PipelinesError as error:
            stop_if_cancelled()
            is_rejected = isinstance(error, Rejected)
            self._rejections += error.results if isinstance(error, Rejected) else ()
            kept = before if is_rejected else self._survey.records.get(number, before)
            self._store(
                {number: kept._replace(failed=self._survey.inputs_hash(number), failed_at=time.time())}
            )
            self._outcomes.listener.window_failed(self._node, number)
            raise
        return True

    def _was_failing_anyway(self, rejected: Rejected) -> bool:
        """A check may fail until all the windows are built, so a window need only not make it worse."""
        with self._writing:
            errors = [result for result in rejected.results if result.is_error]
            has_passed = all(
                self._observed.record(r.check).version and not self._observed.record(r.check).failures
                for r in errors
            )
            if any(r.verdict.errored for r in errors) or (self._is_alone and has_passed):
                return False
            if not self._has_baseline:
                if self._node.key in self._observed.missing:
                    self._write(self._windowing.nothing(), ())
                self._checks.tolerate_present_failures()
                self._has_baseline = True
            return all(map(self._checks.tolerates, errors))

    def _write(self, batch: Batch, numbers: Sequence[int]) -> None:
        node, started, committed = self._node, time.monotonic(), list[tuple]()
        seen = {number: self._survey.seen.get(number, {}) for number in numbers}
        moved: set[int] = set()

        def take_turn() -> None:
            if not turn:
                turn.append(held.enter_context(self._writing))

        def before_statement(tokens: Sequence[Token]) -> None:
            if tokens and tokens[0].word not in _ONLY_READ:
                take_turn()

        def check(staged: Relation | None) -> None:
            take_turn()
            moved.update(number for number in numbers if len(numbers) == 1 and self._has_moved(number))
            if batch.is_last:
                self._outcomes.checked_signals.before_publishing(node, self._checks.checks, staged)
            if numbers:
                self._checks.run(staged)
            stop_if_cancelled()
            self._claim.verify()

        def commit(built: Built) -> None:
            take_turn()
            series, survey = self._windows.state.series, self._survey
            backfill = next(iter(self._windows.state.backfill), "")  # a sync may finish what one began
            records = {
                n: WindowRecord(series, survey.code, seen[n], survey.others, backfill, n in moved)
                for n in numbers
            }
            record = self._record_after(built, records, is_last=batch.is_last)
            others = self._outcomes.invalidated_records(built)
            self._outcomes.recorder.write({node: record, **others}, self._windows.parts(records))
            committed.append((record, records))

        attempt = Attempt(
            full_refresh=self._refreshes,
            exists=node.key not in self._observed.missing,
            code_changed=self._observed.record(node).code != node.code_hash,
            detail=self._observed.record(node).detail,
            job_key=fingerprint(node.key, uuid.uuid4().hex),  # writing a window twice does no harm
            commit=commit,
            check=check,
            before_statement=before_statement,
            before_merging=lambda staging: take_turn(),
            has_checks=bool(numbers and self._checks.checks),
            inputs=self._inputs,
            batch=batch,
        )
        turn: list[object] = []
        with ExitStack() as held, self._builder.one_connection():
            try:
                built = self._builder.build(node, attempt)
            except Rejected:
                self._checks.restore_failures()
                raise
            if not committed:
                commit(built)
            record, records = committed[-1]
            self._outcomes.record_build(node, replace(built, changed=True), record, is_stored=True)
            self._survey.records.update(records)
            self._survey.forced.difference_update(numbers)
            self._has_built = True
            self._publish(
                replace(built, version=record.version, seconds=time.monotonic() - started, windows=numbers),
                batch,
            )

    def _publish(self, built: Built, batch: Batch) -> None:
        if self._last:
            self._outcomes.listener.windows_built(self._node, self._last)
            self._last = None
        if batch.is_last:
            self._last = built
        elif built.windows:
            self._outcomes.listener.windows_built(self._node, built)

    def _has_moved(self, number: int) -> bool:
        """Whether a window's inputs changed after the survey. Raises _Shrunk if that would cost history."""
        is_protected = self._survey.is_protected(number) and not self._backfill
        if self._reading.observed.inputs(self._node) == self._read:
            self._reading.after_reading()
        is_in_doubt = self._reading.observed.inputs(self._node) != self._read or self._windows.is_quick
        knows = self._run.workspace.engine(self._node.engine).signals.knows_outside_writes
        if not (is_in_doubt or (is_protected and (not knows or self._observed.estimated))):
            return False
        now = self._windows.inputs.look(range(number, number + 1)).get(number, {})
        if is_protected and self._survey.records[number].has_shrunk(now):
            self._survey.seen[number] = now
            raise _Shrunk("An input has lost rows in this window, so it was left as it is.")
        return now != self._survey.seen.get(number, {})

    def _record_after(self, built: Built, records: dict[int, WindowRecord], *, is_last: bool) -> Record:
        survey, before = self._survey, self._before
        # A new window that has no rows yet must not make an append below the model run again.
        is_timed = bool(self._windows.inputs.columns)
        self._is_new_data |= not (
            is_timed and before.version and not self._backfill and self._read == before.inputs
        )
        self._is_new_data |= any(r.seen or n in survey.records for n, r in records.items()) or self._refreshes
        token = uuid.uuid4().hex[:20]
        if is_last:
            after = replace(
                survey, records={**survey.records, **records}, forced=survey.forced - records.keys()
            )
            state = self._windows.settled(after)
        else:
            state = replace(self._windows.state, due=True, unsure=bool(survey.forced))
        record = self._record(token if self._is_new_data else repeated_version(before.version, token), state)
        hooks = [MODEL_HOOKS] * built.hooks_follow + [PROJECT_HOOKS] * self._builder.has_closing_hooks
        building = not (is_last or self._is_atomic)
        return replace(
            record, implicit=self._inputs.recorded, detail=built.detail, hooks=hooks, building=building
        )

    def _record(self, version: str, state: WindowState) -> Record:
        node, before = self._node, self._before
        return Record(
            version=version,
            code=node.code_hash,
            inputs=self._reading.observed.inputs(node),
            first_code=node.code_hash
            if not self._windows.before.through and not self._windows.is_adopted
            else before.first_code,
            source_code=self._observed.graph.source_code(node),
            estimated=self._windows.is_quick or self._observed.reads_estimate(node),
            windows=state.stored,
        )

    def _end(self, *, is_adoption: bool) -> None:
        """Records how the windows stand. A model with no window to build keeps its version."""
        node, before, so_far = self._node, self._before, self._observed.record(self._node)
        state = self._windows.settled()
        if state.backfill and not self._backfill:
            id_, *limits = state.backfill
            if all(
                n in self._survey.records and self._survey.records[n].backfill == id_ for n in range(*limits)
            ):
                state = replace(state, backfill=())
        if is_adoption:  # the windows that it has no rows for wait until it next runs
            state = replace(state, due=False)
        is_same = self._has_built or not (before.building or (so_far.building and not self._is_atomic))
        record = self._record((is_same and so_far.version) or uuid.uuid4().hex[:20], state)
        implicit = so_far.implicit
        if not self._has_built and before.implicit:
            now = self._observed.implicit.get(node, {})
            implicit = {
                **before.implicit,
                **{n: now[n] for n in now if input_named(n).kind is not InputKind.COMMENTS},
            }
        # Keeping the failures lets the wait between retries go on growing.
        record = replace(record, implicit=implicit, detail=so_far.detail, hooks=so_far.hooks)
        if state.flags.get("failed") and state.due:
            record = replace(record, failures=before.failures, failed_code=before.failed_code)
        if node.key not in self._observed.missing or so_far.windows:
            self._outcomes.recorder.put(node, record, is_stored=record == so_far and self._has_built)
        self._observed.unverified.discard(node.key)

    def _store(self, records: dict[int, WindowRecord]) -> None:
        with self._writing:
            self._outcomes.recorder.write({}, self._windows.parts(records))
            self._survey.records.update(records)

    def _report_state(self) -> None:
        before, state = self._windows.before, WindowState.of(self._observed.record(self._node).windows)
        if (state.flags, state.undated) != (before.flags, before.undated):
            for note in replace(state, backfill=()).notes(self._node.key, self._windowing):
                self._run.log(f"Note: {self._node.key}: {note}.")
        built = {
            number
            for number, record in self._survey.records.items()
            if record.code and number in self._survey.numbers
        }
        if self._asked is not None:
            built = set(self._asked).difference(self._survey.left_of(self._asked, self._backfill))
        self._outcomes.listener.windows_surveyed(self._node, before, state, built)

    def _finish(self, detail: Mapping[str, Any]) -> None:
        self._builder.finish(self._node, detail, with_hooks=True)
        self._outcomes.record_passed_hooks(self._node, MODEL_HOOKS)
