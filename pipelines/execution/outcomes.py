"""The last two phases of a step: recording how it ended, and reporting that."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from pipelines.core.builder import Builder, Built, ChangedRows, RunContext
from pipelines.core.engine import Claim
from pipelines.core.errors import Cancelled, EngineError
from pipelines.core.graph import Check, CheckKind, Node, Refresh, Relation, Step
from pipelines.core.hints import Ranges
from pipelines.core.implicit import Input, InputKind, input_named
from pipelines.core.observation import Observation
from pipelines.core.records import PROJECT_HOOKS, Record
from pipelines.core.report import CheckResult, Listener, Report
from pipelines.execution.source_checks import CheckedSignals
from pipelines.state.implicit import InputReader, StepInputs
from pipelines.state.observer import Observer
from pipelines.state.recorder import Recorder
from pipelines.state.records import StepRecords


class Outcomes:
    """Keeps a run's records, its observation and its report in step. Safe from any thread."""

    def __init__(
        self,
        run: RunContext,
        observed: Observation,
        claims: Mapping[str, Claim],
        report: Report,
        listener: Listener,
    ) -> None:
        self._run = run
        self.listener = listener
        self.observed = observed
        self.report = report
        self.observer = Observer(run.workspace, run.names)
        self.checked_signals = CheckedSignals(run, observed)
        # For each transfer, what this run wrote to its source.
        self.changed_rows: dict[Node, ChangedRows] = {}
        self.changed_ranges: dict[Node, Ranges] = {}
        self.recorder = Recorder(
            StepRecords(run.workspace, run.names, claims) if run.writable else None, observed
        )

    # Record

    def invalidated_records(self, built: Built) -> dict[Step, Record]:
        """Keeps views out of date, in case this run does not reach them."""
        views = self.observed.graph.steps(built.invalidated) & self.observed.records.keys()
        return {view: replace(self.observed.record(view), building=True) for view in views}

    def record_build(self, node: Node, built: Built, record: Record, *, is_stored: bool) -> None:
        observed = self.observed
        self.recorder.put(node, record, is_stored=is_stored)
        observed.implicit.pop(node, None)
        if built.changed:
            observed.note_rebuilt(node)
        observed.missing.discard(node.key)
        observed.invalidated |= built.invalidated
        for view, stale in self.invalidated_records(built).items():
            self.recorder.put(view, stale, is_stored=is_stored)
        observed.unverified.discard(node.key)
        if node.refresh is Refresh.LIVE and built.changed:  # any of its rows may differ now
            for transfer in list(self.changed_rows):
                if node.key in observed.graph.through_views(transfer.deps):
                    self.changed_rows.pop(transfer, None)
        if built.signal:
            observed.signals[node.key] = built.signal
        elif node.self_changing and not built.skipped:
            with suppress(EngineError):
                observed.signals[node.key] = self.observer.signal(node)
                observed.estimated.discard(node.key)

    def hand_on(self, changed: Mapping[Node, ChangedRows]) -> None:
        """Keeps what an incremental wrote for its transfers."""
        self.changed_rows.update(changed)
        for transfer in changed:
            self.checked_signals.unscanned |= self.observed.graph.through_views(transfer.deps)

    def record_source_check(self, result: CheckResult) -> None:
        """A transfer has run a check again. Listeners hear of each check at most once in a run."""
        check = result.check
        is_news = result.is_error and check.id not in self.report.checks
        self.record_check(result, self.observed.inputs(check), quietly=not is_news)
        if result.is_error:
            self.report.checks[check.id] = result

    def record_check(
        self, result: CheckResult, inputs: Mapping[str, str], *, quietly: bool = False
    ) -> CheckResult:
        check, before = result.check, self.observed.record(result.check)
        if check.kind in (CheckKind.DATA, CheckKind.UNIT):
            record = Record("ran", check.code_hash, inputs, signal=self.checked_signals.noted.get(check, ""))
            record = replace(record, implicit=self._implicit_inputs(result))
            record = replace(record, estimated=self.observed.reads_estimate(check))
            if result.is_error:
                streak = replace(record, failures=before.failures, failed_code=before.failed_code)
                record = streak.after_failure(check.code_hash, time.time())
            self.recorder.put(check, record)
        if not quietly:
            self._report_check(result)
        return result

    def _implicit_inputs(self, result: CheckResult) -> Mapping[str, str] | None:
        """A table's value from before the check ran is the safe one, where the run has it."""
        check, observed = result.check, self.observed
        log, earlier = (
            StepInputs(self._run.workspace, self._run.names, observed, check),
            observed.implicit.pop(check, {}),
        )
        with suppress(EngineError):  # the check has reported it
            log.begin()
            for read in result.verdict.inputs:
                log.add(read)
        known = (earlier.keys() & log.values.keys()) - observed.also_reads.get(check, {}).keys()
        log.values |= {name: earlier[name] for name in known if input_named(name).kind is InputKind.ROWS}
        return log.recorded

    def record_rejection(self, results: Iterable[CheckResult]) -> None:
        """The checks' records go on describing the published version. A failed one is only made due."""
        for result in results:
            if result.is_error:
                self.recorder.put(result.check, replace(self.observed.record(result.check), inputs={}))
            self._report_check(replace(result, unpublished=True))

    def record_passed_hooks(self, node: Node, which: str) -> None:
        record = self.observed.record(node)
        if which in record.hooks:
            record = replace(record, hooks=[hooks for hooks in record.hooks if hooks != which])
            is_complete = not (record.hooks or record.rejected or self.observed.why_stale(node))
            self.recorder.put(node, replace(record, failures=0, failed_code="") if is_complete else record)

    def allow_for_hooks(self, builder: Builder, steps: Iterable[Step]) -> None:
        """Keeps what hooks wrote from counting as a change, or each run would call for another."""
        reader = InputReader(self._run.workspace, self._run.names, self.observed)

        def is_written(step: Step, read: Input) -> bool:
            if read.kind is not InputKind.ROWS:
                return False
            return builder.hooks_wrote(Relation(*read.subject), is_asset=bool(reader.key_of(step, read)))

        for step in steps:
            record = self.observed.record(step)
            values = record.implicit or {}
            kept = {name: value for name, value in values.items() if not is_written(step, input_named(name))}
            if step.id in self.report.built and (rewritten := builder.rewritten_inputs(step)):
                log = StepInputs(self._run.workspace, self._run.names, self.observed, step)
                with suppress(EngineError):  # the build stands
                    for read in rewritten:
                        log.add(read)
                kept |= log.values
            if kept != values:
                self.recorder.put(step, replace(record, implicit=kept))

    def record_failed_project_hooks(self, nodes: Sequence[Node], checks: Sequence[Check]) -> None:
        """They are tried again with the assets that await them, or if there are none, with a check."""
        waiting: list[Step] = [node for node in nodes if PROJECT_HOOKS in self.observed.record(node).hooks]
        for step in waiting or [check for check in checks if check.id in self.report.checks][:1]:
            self.recorder.put(step, self.observed.record(step).after_failure(step.code_hash, time.time()))

    def fail(self, step: Step, problem: str, rejected: str = "") -> None:
        record = replace(self.observed.record(step), rejected=rejected)
        if isinstance(step, Check):  # so that it waits out its backoff, unless its data changes again
            record = replace(record, inputs=self.observed.inputs(step))
        elif record.creating and not self._may_be_partly_built(step):
            record = replace(record, creating=False)  # if someone now restores the table, it must be kept
        if isinstance(step, Node):
            record = replace(record, failed_inputs=self.observed.failure_hash(step))
        self.recorder.put(step, record.after_failure(step.code_hash, time.time()))
        self.report_failure(step.id, problem)

    def _may_be_partly_built(self, node: Node) -> bool:
        """Whether a failed build may have left a table that the next would only add to."""
        with suppress(EngineError):
            engine = self._run.workspace.engine(node.engine)
            return node.incremental and bool(engine.kind(self._run.names.relation(node.key)))
        return True

    # Report

    def report_start(self, step: Step) -> None:
        self.listener.started(step)

    def report_build(self, node: Node, built: Built) -> None:
        engine, relation = self._run.workspace.engine(node.engine), self._run.names.relation(node.key)
        built = replace(built, table=str(relation))
        if node.has_table:
            with suppress(EngineError, Cancelled), engine.session():  # the build stands without these
                is_counted = node.refresh is Refresh.STORED and "row_count" not in built.metadata
                rows = engine.row_count_to_report(relation, is_new=built.from_scratch) if is_counted else None
                size = {} if rows is None else {"row_count": rows}
                built = replace(built, metadata={**size, **built.metadata}, columns=engine.columns(relation))
        self.report.built[node.key] = built
        self.listener.built(node, built)

    def _report_check(self, result: CheckResult) -> None:
        self.report.checks[result.check.id] = result
        self.listener.checked(result)

    def report_failure(self, name: str, problem: str) -> None:
        self.report.failed[name] = problem
        self.listener.failed(name, problem)
