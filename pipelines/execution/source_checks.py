"""Tells a transfer whether its source's checks saw the rows that it reads, and runs them again if not.

A check that guards a transfer is recorded with its table's signal from just before it ran. While the table
has that signal, it has the rows that passed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from pipelines.core.builder import Builder, RunContext, SourceChecks
from pipelines.core.errors import EngineError, PipelinesError
from pipelines.core.graph import Check, Node, Refresh, Relation
from pipelines.core.observation import Observation
from pipelines.core.report import CheckResult
from pipelines.execution.publish_checks import PublishChecks, Rejected
from pipelines.state.observer import Observer


class SourceRejected(Rejected):
    """The rows that a transfer was about to copy failed a check of their own table."""

    def __init__(self, failed: Sequence[CheckResult]) -> None:
        names = ", ".join(f"{result.check.name} ({result.check.file})" for result in failed)
        problems = "".join(f"\n{result.verdict.message}" for result in failed if result.verdict.errored)
        PipelinesError.__init__(
            self,
            f"The source changed after its checks, and now fails {names}, so nothing was copied. "
            f"Readers still have the earlier version. Correct the source, and run again.{problems}",
        )


class CheckedSignals:
    """The signals that one run's checks saw. It reads only those that a transfer will ask about."""

    def __init__(self, run: RunContext, observed: Observation) -> None:
        self._run = run
        self._observed = observed
        self._observer = Observer(run.workspace, run.names)
        nodes = observed.graph.nodes
        # An external table's signal is among its checks' inputs already.
        guards = (check for checks in observed.graph.source_checks.values() for check in checks)
        self._guards = {check for check in guards if not nodes[check.asset].external}
        # For these, `ChangedRows` says what the checks saw.
        large = observed.hints if observed.is_quick else ()
        self.unscanned = {
            key for key in large if run.workspace.engine(nodes[key].engine).capabilities.transactions
        }
        self._by_version: dict[tuple[str, str], str] = {}
        self.noted: dict[Check, str] = {}

    def before_check(self, check: Check) -> None:
        if check in self._guards and check.asset not in self.unscanned:
            version = check.asset, self._observed.version(check.asset)
            with suppress(EngineError):  # the check will report it
                self._by_version[version] = self._by_version.get(version) or self.read(check.asset)
                self.noted[check] = self._by_version[version]

    def before_publishing(self, node: Node, checks: Iterable[Check], staged: Relation | None) -> None:
        engine = self._run.workspace.engine(node.engine)
        if engine.capabilities.transactions and (guards := self._guards_on(node, checks)):
            signal = engine.signals.read(staged or self._run.names.relation(node.key))
            self.noted.update(dict.fromkeys(guards, signal))

    def after_publishing(self, node: Node, checks: Iterable[Check]) -> None:
        """Without transactions, a staged table's signal is not the one that the published table gets."""
        engine = self._run.workspace.engine(node.engine)
        if not engine.capabilities.transactions and node.refresh is Refresh.STORED and not node.watched:
            for check in self._guards_on(node, checks):
                self.before_check(check)

    def _guards_on(self, node: Node, checks: Iterable[Check]) -> list[Check]:
        own = [check for check in checks if check in self._guards and check.asset == node.key]
        return [] if node.key in self.unscanned else own

    def read(self, key: str) -> str:
        return self._observer.signal(self._observed.graph.nodes[key])

    def passed_at(self, check: Check) -> str | None:
        """The signal of the check's table when it last passed, if that is known."""
        observed, record = self._observed, self._observed.record(check)
        if record.failures or record.code != check.code_hash:
            return None
        if check in self._guards:
            return record.signal
        is_known = record.inputs == observed.inputs(check) and not record.estimated
        return observed.signals.get(check.asset) if is_known else None


class TransferSourceChecks(SourceChecks):
    """The checks of one transfer's source, for one attempt."""

    def __init__(
        self,
        run: RunContext,
        builder: Builder,
        node: Node,
        signals: CheckedSignals,
        publish_checks: PublishChecks,
        record: Callable[[CheckResult], None],
    ) -> None:
        self._run = run
        self._builder = builder
        self._node = node
        self._signals = signals
        self._publish_checks = publish_checks
        self._record = record
        [self._source] = node.deps
        guards = run.names.graph.source_checks[node]
        self._passed = {c: signals.passed_at(c) for c in guards if c.asset not in run.names.deferred}
        self._now: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._passed)

    def look(self) -> str:
        tables = {self._source, *(check.asset for check in self._passed)}
        self._now = {key: self._signals.read(key) for key in tables}
        return self._now[self._source]

    def are_due(self) -> bool:
        return any(signal != self._now[check.asset] for check, signal in self._passed.items())

    @contextmanager
    def opened(self) -> Iterator[Callable[[Relation | None], None]]:
        checks = PublishChecks(self._run, self._builder, self._node, list(self._passed))
        self._publish_checks.close_other_projects()  # a process can have only one dbt project open
        try:
            with checks:
                checks.open_other_projects()
                yield lambda copy: checks.run(copy, self._source)
        except Rejected:
            checks.restore_failures()
            failed = [result for result in checks.results if result.is_error]
            for result in failed:
                self._record(result)
            raise SourceRejected(failed) from None
        for result in checks.results:
            self._passed[result.check] = self._signals.noted[result.check] = self._now[result.check.asset]
            self._record(result)
        self._publish_checks.open_other_projects()
