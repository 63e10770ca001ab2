"""Checks a table's new version while readers still have the old one."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from pipelines.core.builder import Builder, RunContext, Verdict
from pipelines.core.cancellation import on_cancel, stop_if_cancelled
from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Check, Node, Relation
from pipelines.core.implicit import ABOUT_A_TABLE
from pipelines.core.report import CheckResult
from pipelines.execution.builders import StepGroup


class Rejected(PipelinesError):
    """A new version failed a check, so it must not be published."""

    def __init__(
        self, failed: Sequence[Check], message: str = "", results: Sequence[CheckResult] = ()
    ) -> None:
        super().__init__(
            message
            or f"The new version failed {', '.join(c.name for c in failed)}, so it was not published. "
            "Readers still have the earlier version."
        )
        self.results = results


def run_check(builder: Builder, check: Check, staged: Mapping[str, Relation] | None = None) -> CheckResult:
    started = time.monotonic()
    try:
        verdict = builder.check_staged(check, staged) if staged else builder.check(check)
    except PipelinesError as error:
        verdict = Verdict(passed=False, message=f"{check.file}: {error}", errored=True)
    stop_if_cancelled()  # an interrupted check has no verdict
    return CheckResult(check, verdict, time.monotonic() - started)


class PublishChecks(ExitStack):
    """One build's checks. Enter it before the build's transaction, and leave it after."""

    def __init__(self, run: RunContext, builder: Builder, node: Node, checks: Sequence[Check]) -> None:
        super().__init__()
        self._run = run
        self._node = node
        self.checks = checks
        self._builders = {StepGroup.of(node): builder}
        self._after_rollback = ExitStack()
        self.results: list[CheckResult] = []
        self._tolerated: dict[Check, int] = {}  # how many failing rows the published table has already

    def open_other_projects(self) -> None:
        """Their hooks use connections of their own, which would wait for the build's locks."""
        for group in dict.fromkeys(map(StepGroup.of, self.checks)):
            if group not in self._builders:
                self._builders[group] = builder = group.builder(self._run)
                self.enter_context(on_cancel(builder.cancel))
                self.enter_context(builder.session([], self._checks_of(group)))

    def close_other_projects(self) -> None:
        self.close()
        own = StepGroup.of(self._node)
        self._builders = {own: self._builders[own]}

    def run(self, staged: Relation | None, key: str | None = None) -> None:
        """Raises Rejected if a check fails. `staged` stands for `key`, by default the asset being built."""
        self.results, failed, rows = [], list[Check](), dict[Check, int]()
        for check in self.checks:
            if any(other.id in check.gates for other in failed):
                continue
            result = run_check(
                self._builders[StepGroup.of(check)], check, staged and {key or self._node.key: staged}
            )
            if staged and not key and not result.is_error and self._read_old_version(result):
                continue  # so it runs again after the publish
            if result.is_error and self.tolerates(result):
                rows[check] = result.verdict.failing_rows or 0
                continue  # so it runs again once all the windows are built
            self.results.append(result)
            failed += [check] * result.is_error
            if result.verdict.errored:  # the engine may have aborted the transaction
                raise Rejected(failed, results=self.results)
        if failed:
            for group, builder in self._builders.items():
                self._after_rollback.enter_context(builder.keeping_failures(self._checks_of(group)))
            raise Rejected(failed, results=self.results)
        self._tolerated = {check: rows[check] for check in self._tolerated if check in rows}

    def tolerate_present_failures(self) -> None:
        """From now on, a check rejects a version only if it has more failing rows than the published one."""
        results = (run_check(self._builders[StepGroup.of(check)], check) for check in self.checks)
        self._tolerated = {
            result.check: result.verdict.failing_rows or 0 for result in results if result.is_error
        }

    def tolerates(self, result: CheckResult) -> bool:
        rows = result.verdict.failing_rows
        return (
            rows is not None and not result.verdict.errored and rows <= self._tolerated.get(result.check, -1)
        )

    def _read_old_version(self, result: CheckResult) -> bool:
        """A dbt test that finds its table by hand or in `graph` gets the published one."""
        table = self._run.names.relation(self._node.key)
        tables = (Relation(*read.subject) for read in result.verdict.inputs if read.kind in ABOUT_A_TABLE)
        return result.check.tool == "dbt" and table in tables

    def restore_failures(self) -> None:
        """Call this once a rejected build has been rolled back."""
        self._after_rollback.close()

    def _checks_of(self, group: StepGroup) -> list[Check]:
        return [check for check in self.checks if StepGroup.of(check) == group]
