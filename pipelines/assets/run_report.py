"""One report of a whole Dagster run, which may have several of our ops and a team's own steps."""

import time
from collections.abc import Collection

from dagster import (
    AssetCheckEvaluation,
    AssetCheckSeverity,
    AssetMaterialization,
    DagsterEvent,
    JobDefinition,
)

from pipelines.assets.step_request import ids_of
from pipelines.core.builder import Built, Verdict
from pipelines.core.graph import PYTHON, Graph, Node, Step
from pipelines.core.report import CheckResult, Listener, Report
from pipelines.core.secrets import redact
from pipelines.dagster_internals.steps import failure_of, is_failure, keys_of_step, result_of
from pipelines.execution.executor import Execution
from pipelines.execution.python_steps import HELD_BACK


class RunReport:
    """The executions in this process report for themselves. All else is read from the run's events."""

    def __init__(self, graph: Graph, listener: Listener | None = None) -> None:
        self.executions: list[Execution] = []
        self._graph = graph
        self._listener = listener or Listener()
        self._report = Report()
        self._started: dict[str | None, float] = {}

    @property
    def is_cancelled(self) -> bool:
        return any(execution.is_cancelled for execution in self.executions)

    def read(self, job: JobDefinition, event: DagsterEvent, *, in_process: bool = True) -> None:
        """Call this with each event, as it comes."""
        if event.is_step_start:
            self._started[event.step_key] = time.monotonic()
        result = result_of(event)
        if isinstance(result, AssetCheckEvaluation):
            keys: Collection = [result.asset_check_key]
        elif result:
            keys = [result.asset_key]
        else:
            keys = keys_of_step(job, event) if event.is_step_start or is_failure(event) else ()
        graph = self._graph
        found = [graph.nodes.get(id_) or graph.checks.get(id_) for id_ in ids_of(graph, keys)]
        steps = graph.in_order(step for step in found if step and (step.tool == PYTHON or not in_process))
        for step in steps:
            if result:
                self._note_result(step, result, time.monotonic() - self._started.get(event.step_key, 0))
            elif event.is_step_start:
                self._listener.started(step)
        if steps and is_failure(event):
            self._note_failure(steps, event)

    def _note_result(
        self, step: Step, result: AssetMaterialization | AssetCheckEvaluation, seconds: float
    ) -> None:
        if isinstance(step, Node):
            self._report.built[step.key] = Built(seconds=seconds)
            self._listener.built(step, self._report.built[step.key])
        else:
            assert isinstance(result, AssetCheckEvaluation)
            is_warning = result.severity is AssetCheckSeverity.WARN
            message = result.description or ("" if result.passed else "It did not pass.")
            verdict = Verdict(result.passed, message=message, warning=is_warning and not result.passed)
            self._report.checks[step.id] = CheckResult(step, verdict, seconds)
            self._listener.checked(self._report.checks[step.id])

    def _note_failure(self, steps: list[Step], event: DagsterEvent) -> None:
        report, (problem, place) = self._report, failure_of(event)
        if (
            any(ran.is_error and ran.check.blocking for step in steps if (ran := report.checks.get(step.id)))
            and steps[0].tool == PYTHON
        ):
            return
        unreported = [step for step in steps if step.id not in report.built and step.id not in report.checks]
        if steps[0].tool != PYTHON:  # our op lists what failed. The rest waited for that.
            failed = [step for step in unreported if f"{step.id} failed: " in problem]
            is_explained = failed or not report.ok
            unreported = failed if is_explained else unreported
        elif problem.startswith(HELD_BACK):
            report.held.update(dict.fromkeys((step.id for step in steps), problem.removeprefix(HELD_BACK)))
            return
        else:  # its checks waited for it
            unreported = [step for step in unreported if isinstance(step, Node)] or unreported or steps[:1]
        for step in unreported:
            report.built.pop(step.id, None)
            line = next((f":{line}" for file, line in reversed(place) if file.endswith(step.file)), "")
            report.failed[step.id] = redact(
                f"{step.file}{line}: {problem}" if step.tool == PYTHON else problem
            )
            self._listener.failed(step.id, report.failed[step.id])

    def whole(self, steps: Collection[Step]) -> Report:
        """Of a run that has ended, and was to take `steps`."""
        parts = [*(execution.report for execution in self.executions), self._report]
        if len(parts) == 2 and not any(step.tool == PYTHON for step in steps):
            return parts[0]
        graph, report = self._graph, Report()
        for part in parts:
            report.built |= part.built
            report.checks |= part.checks
            report.failed |= part.failed
            report.held |= part.held
        report.built = {step.id: report.built[step.id] for step in graph.in_order(graph.steps(report.built))}
        errors = (name for name, ran in report.checks.items() if ran.is_error)
        causes = {name: name for name in (*report.failed, *errors)}
        said_to_wait, report.held = report.held, {}
        for step in graph.with_needs(steps):
            cause = next((causes[need.id] for need in graph.needs[step] if need.id in causes), None)
            waits_for = said_to_wait.get(step.id)
            # An asset that chose to materialize nothing stops its readers too, but that is no failure.
            cause = cause or (waits_for if waits_for in causes or waits_for in graph.checks else None)
            if step.id in causes or step.id in report.built or step.id in report.checks:
                continue
            if cause:
                causes[step.id] = cause
            if cause and step in steps:
                report.held[step.id] = cause
            elif step in steps and isinstance(step, Node):
                report.unchanged.append(step.key)
        return report
