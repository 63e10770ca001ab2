"""The phases of one step: decide, prepare, build, check, publish, record, report."""

import threading
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

from pipelines.core.builder import Builder, RunContext
from pipelines.core.cancellation import is_cancelled, stop_if_cancelled
from pipelines.core.engine import Claim
from pipelines.core.errors import EngineError, PipelinesError
from pipelines.core.graph import Check, Node, Step
from pipelines.core.observation import Reason
from pipelines.core.planner import Plan, Planner
from pipelines.core.records import PROJECT_HOOKS, Record
from pipelines.core.report import CheckResult
from pipelines.core.secrets import redact
from pipelines.core.window_plan import WindowState
from pipelines.execution.build import AssetBuild
from pipelines.execution.clones import ProductionClones
from pipelines.execution.landing import note_before_build
from pipelines.execution.outcomes import Outcomes
from pipelines.execution.publish_checks import Rejected, run_check
from pipelines.execution.source_readings import SourceReadings, StepReading
from pipelines.execution.window_build import WindowedBuild


class StepPipeline:
    """Runs single steps, from any thread. `AssetBuild` has the middle phases, and `Outcomes` the last two."""

    def __init__(
        self, run: RunContext, planner: Planner, plan: Plan, claims: Mapping[str, Claim], outcomes: Outcomes
    ) -> None:
        self._run = run
        self._planner = planner
        self._plan = plan
        self._claims = claims
        self.outcomes = outcomes
        self._observed, self._observer = outcomes.observed, outcomes.observer
        self._readings = SourceReadings(run, outcomes.observed)
        self._clones = ProductionClones(run, outcomes)
        self._marks: dict[Step, Record] = {}
        engines = run.workspace.config.engines
        # An engine's steps and windows share its threads.
        self.threads = {name: threading.Semaphore(engine.threads) for name, engine in engines.items()}

    def run(self, builder: Builder, step: Step) -> bool:
        """Returns whether the steps after this one may run."""
        try:
            if not (reason := self.reason_to_run(step)):
                return True
            if self._fails_fast(step):
                return False
            self.outcomes.report_start(step)
            if isinstance(step, Check):
                return not self._check(builder, step).is_error
            with nullcontext() if step.windows else builder.one_connection():
                self._build(builder, step, reason)
            return True
        except Rejected as error:
            assert isinstance(step, Node)
            self.outcomes.fail(step, f"{step.file}: {error}", rejected=self._observed.rejection_hash(step))
            return False
        except PipelinesError as error:
            problem = str(error) + self._missing_sources(step)
        except Exception as error:  # a bug of ours or of a library must not stop unrelated steps
            problem = redact("".join(traceback.format_exception(error)))
        stop_if_cancelled()  # a cancelled step has not failed
        self.outcomes.fail(step, problem if step.file in problem else f"{step.file}: {problem}")
        return False

    def _missing_sources(self, step: Step) -> str:
        """A hint for a step that failed on a local engine which lacks some of its sources."""
        graph, engines = self._observed.graph, self._run.workspace.config.engines
        absent = (
            graph.nodes[key] for key in sorted(graph.through_views(step.reads) & self._observed.missing)
        )
        keys = [node.key for node in absent if node.external and not engines[node.engine].capabilities.shared]
        if not keys or self._run.workspace.config.production:
            return ""
        return f"\nMissing sources: {', '.join(keys)}. `pipelines pull --from prod` copies samples of them."

    def _fails_fast(self, step: Step) -> bool:
        """Holds a step back after any failure, if its project asks for that."""
        report = self.outcomes.report
        if step.tool == "dbt" and step.project and self._run.workspace.project(step.project).fails_fast:
            errors = [id_ for id_, ran in list(report.checks.items()) if ran.is_error]
            if failures := [*report.failed, *errors]:
                report.held[step.id] = failures[0]
        return step.id in report.held

    def reason_to_run(self, step: Step) -> Reason | None:
        """Asks the planner again, with what the run has changed so far."""
        if step.id in self.outcomes.report.checks:  # it ran before its asset was published
            return None
        if isinstance(step, Node):
            self._observer.read_input_columns(self._observed, step)
            if not self._planner.reason_to_run(self._observed, step):
                self._observer.note_if_dropped(self._observed, step)
                if step.tool == "transfer":
                    self._observer.look_for_edits(self._observed, step)
        return self._planner.reason_to_run(self._observed, step)

    @contextmanager
    def session(
        self, builder: Builder, nodes: Sequence[Node], checks: Sequence[Check], engines: Collection[str]
    ) -> Iterator[None]:
        """Opens a builder. Builds that are not atomic are stored as under way, in case the run is killed."""
        self._clones.make(nodes)
        marks: dict[Step, Record] = {
            node: self._mark(node) for node in nodes if not (node.windows or builder.is_atomic(node))
        }
        self._marks.update(marks)
        with self.outcomes.recorder.building(marks, engines):
            closing = False
            try:
                with builder.session(nodes, checks):
                    yield
                    closing = True
            except PipelinesError:
                if closing and not is_cancelled():
                    self.outcomes.record_failed_project_hooks(nodes, checks)
                raise
            self.outcomes.allow_for_hooks(builder, [*nodes, *checks])
            for node in nodes:
                self.outcomes.record_passed_hooks(node, PROJECT_HOOKS)

    def _mark(self, node: Node) -> Record:
        mark = self._observed.record(node).begun(node.code_hash, creating=node.key in self._observed.missing)
        return replace(mark, write=note_before_build(self._observer, self._observed, node))

    def _build(self, builder: Builder, node: Node, reason: Reason) -> None:
        self._clones.raise_if_failed(node)
        claim = self._claims[node.engine]
        reading, mark = StepReading(self._readings, node), self._marks.get(node)
        build = AssetBuild(self._run, self.outcomes, builder, node, claim, reading, mark)
        claim.verify()
        checks = self._plan.publish_checks.get(node, ())
        if build.is_already_written(reason):
            build.resume()
        elif node.windows:
            windowed = WindowedBuild(self._run, self.outcomes, builder, node, claim, reading, checks)
            windowed.run(reason, self.threads[node.engine])
        else:
            build.run(reason, checks)

    def _check(self, builder: Builder, check: Check) -> CheckResult:
        self.outcomes.checked_signals.before_check(check)
        reading = StepReading(self._readings, check)
        result = run_check(builder, check)
        reading.after_reading()
        return self.outcomes.record_check(result, reading.observed.inputs(check))

    def finish(self, held: Mapping[Step, Step]) -> None:
        report = self.outcomes.report
        report.held.update(
            {step.id: cause.id for step, cause in held.items() if step.id not in report.checks}
        )
        if ran := self._observed.graph.steps([*report.built, *report.checks]):
            self._readings.mark_stale_if_changed(ran, self.outcomes.recorder)
        if self._run.span and report.ok:  # until then, the same command goes on where this one stopped
            for node in (step for step in self._plan.steps if self._observed.record(step).windows):
                state = replace(WindowState.of(self._observed.record(node).windows), backfill=())
                self.outcomes.recorder.put(node, replace(self._observed.record(node), windows=state.stored))
        with suppress(EngineError):
            self.outcomes.recorder.flush()
