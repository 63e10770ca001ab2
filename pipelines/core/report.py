"""What a run did."""

from collections.abc import Collection
from dataclasses import dataclass, field

from pipelines.core.builder import Built, Verdict
from pipelines.core.graph import Check, Node, Step
from pipelines.core.window_plan import WindowState


@dataclass(frozen=True)
class CheckResult:
    """One run of a check."""

    check: Check
    verdict: Verdict
    seconds: float
    unpublished: bool = False  # it ran on a new version that was then rejected

    @property
    def is_error(self) -> bool:
        verdict = self.verdict
        return verdict.errored or not (verdict.passed or verdict.warning or self.check.warn_only)


@dataclass
class Report:
    """The outcome of each of a run's steps, by asset key or check id."""

    built: dict[str, Built] = field(default_factory=dict)  # in the order built
    checks: dict[str, CheckResult] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # with the error; a project's hook is under its name
    held: dict[str, str] = field(default_factory=dict)  # with the step whose failure held it back
    unchanged: list[str] = field(default_factory=list)  # assets that were up to date

    @property
    def ok(self) -> bool:
        return not (self.failed or self.held or any(ran.is_error for ran in self.checks.values()))


class Listener:
    """Is told of a run's progress, from any thread."""

    def log(self, line: str) -> None: ...

    def planned(self, steps: Collection[Step]) -> None: ...

    def started(self, step: Step) -> None: ...

    def built(self, node: Node, built: Built) -> None: ...

    def checked(self, result: CheckResult) -> None: ...

    def failed(self, name: str, problem: str) -> None: ...

    def windows_planned(self, node: Node, count: int) -> None: ...

    def windows_built(self, node: Node, built: Built) -> None:
        """Told of each window as it is published, except one that is reported through `built`."""

    def window_failed(self, node: Node, number: int) -> None: ...

    def windows_surveyed(
        self, node: Node, before: WindowState, after: WindowState, built: Collection[int]
    ) -> None:
        """Told last. `built` has the windows that are in place, or in a backfill, those that it built."""
