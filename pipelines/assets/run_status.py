"""What the UI says of a run as a whole: why it started, what it held back, and whether it is an alert."""

from collections.abc import Collection, Iterator

from dagster import AssetCheckKey, AssetKey, AssetObservation

from pipelines.assets.step_request import ids_of
from pipelines.core.graph import Graph, Node
from pipelines.core.observation import Observation
from pipelines.core.report import Report
from pipelines.dagster_internals.runs import tag_run
from pipelines.dagster_internals.status import failed_before, who_started, withdraw_plans
from pipelines.dagster_internals.steps import RunStep
from pipelines.sensors.run_requests import AUTOMATIC_TAG, REASON_TAG, asset_key, check_key
from pipelines.sensors.staleness import held_back

STILL_FAILING_TAG = "pipelines/still_failing"


def tag_with_reason(step: RunStep) -> None:
    """Our sensors, the worker and commands give their own. A re-execution would inherit its parent's."""
    if REASON_TAG not in step.run.tags or step.run.parent_run_id:
        tag_run(step.instance, step.run, REASON_TAG, who_started(step.run) or "Someone launched it.")


def is_automatic(step: RunStep) -> bool:
    return AUTOMATIC_TAG in step.run.tags and not step.run.parent_run_id


def key_of(graph: Graph, name: str) -> AssetKey | AssetCheckKey:
    return asset_key(graph, name) if name in graph.nodes else check_key(graph, name)


class RunStatus:
    """Sets right how the assets and checks of one step's report show."""

    def __init__(self, step: RunStep, graph: Graph, report: Report) -> None:
        self._step = step
        self._graph = graph
        self._report = report
        self._errors = [name for name, ran in report.checks.items() if ran.is_error]
        self._known = graph.nodes.keys() | graph.checks.keys() if not report.ok else set()
        self._still_failing: Collection[str] = ()

    def is_known_incident(self, observed: Observation, failing_before: Collection[str]) -> bool:
        """Whether all that failed in an automatic run has failed an earlier run, and not passed since.

        If so, the run is tagged, and should succeed: each failed run is an alert.
        """
        step, report = self._step, self._report
        if not is_automatic(step) or report.ok:
            return False
        # A project's hook fails under the project's name, and is recorded on the assets that await it.
        awaiting = [key for key in report.built if observed.record(observed.graph.nodes[key]).failures]
        failing = [name for name in (*report.failed, *self._errors, *awaiting) if name in self._known]
        rejecting = [name for name in self._errors if report.checks[name].unpublished]  # these keep no count
        if not failing or not all(name in failing_before or name in rejecting for name in failing):
            return False
        if not all(failed_before(step.instance, step.run, key_of(self._graph, name)) for name in failing):
            return False
        self._still_failing = failing
        tag_run(step.instance, step.run, STILL_FAILING_TAG, ", ".join(dict.fromkeys(failing))[:500])
        return True

    def held_back(self) -> Iterator[AssetObservation]:
        """An event for each asset that was not built because something before it failed."""
        return (held_back(self._graph, key, cause) for key, cause in self._waiting().items())

    def _waiting(self) -> dict[AssetKey, str]:
        graph, report = self._graph, self._report
        held = {name: cause for name, cause in report.held.items() if isinstance(graph.nodes.get(name), Node)}
        waiting = {asset_key(graph, name): cause for name, cause in held.items()}
        causes = {**{name: name for name in report.failed if name in graph.nodes}, **held}
        causes |= {c.asset: c.id for name in self._errors if (c := report.checks[name].check).blocking}
        for name, cause in causes.items():
            for key in self._step.later_assets_below(asset_key(graph, name)):
                waiting.setdefault(key, cause)
        return waiting

    def withdraw_what_was_not_tried(self) -> None:
        """In a known incident, what failed goes on showing the run that it first failed."""
        step, report = self._step, self._report
        tried = {*report.built, *report.checks, *report.failed}.difference(self._still_failing)
        keys = [key for key in step.outputs.values() if tried.isdisjoint(ids_of(self._graph, [key]))]
        if report.ok and step.is_alone:  # a run that succeeds clears an earlier failure of what is up to date
            keys = [key for key in keys if isinstance(key, AssetCheckKey)]
        waiting = self._waiting()
        withdraw_plans(step.instance, step.run, {*keys, *waiting, *step.checks_of_later_steps(waiting)})
