"""Which windows a plan would build, for `plan` to show."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pipelines.core.builder import RunContext
from pipelines.core.errors import EngineError
from pipelines.core.graph import Node, Refresh, reachable
from pipelines.core.observation import Observation
from pipelines.core.planner import Plan, Planner
from pipelines.core.window_plan import WindowState
from pipelines.core.windows import Batch
from pipelines.execution.builders import StepGroup
from pipelines.state.windows import ModelWindows

_MOST_DRY_RUNS = 12


class WindowPreview:
    """`plan` leaves out a model whose inputs have changed in no window that may be built."""

    def __init__(self, run: RunContext, planner: Planner, observed: Observation) -> None:
        self._run = run
        self._observed = observed
        self.windows: dict[Node, list[int]] = {}
        self.follows: dict[Node, str] = {}  # an input whose rebuild may call for more windows
        self._states: dict[Node, WindowState] = {}
        self.plan = planner.plan(observed)
        for node in [step for step in self.plan.steps if isinstance(step, Node) and step.windows]:
            if node in self.plan.steps and not self._survey(self.plan, node):
                record = replace(observed.record(node), code=node.code_hash, inputs=observed.inputs(node))
                observed.records[node] = replace(record, windows=self._states[node].stored)
                self.plan = planner.plan(observed)

    def _survey(self, plan: Plan, node: Node) -> bool:
        """Returns whether it may have any window to build."""
        run, graph = self._run, self._observed.graph
        try:
            windows = ModelWindows(run, self._observed, node)
        except EngineError:  # its build will report this
            return True
        # A range that is only being planned is no unfinished backfill.
        self._states[node] = replace(windows.settled(), backfill=windows.before.backfill)
        survey, windowing = windows.survey, windows.windowing
        due = set(windows.to_build(plan.steps[node].cause))
        if windows.asked is not None:
            self.windows[node] = sorted(due)
            return True
        if self._starts_from_production(node):
            due.intersection_update(survey.recent)

        def copied_from(key: str) -> tuple[str, ...]:
            each = graph.nodes[key]
            return each.deps if each.tool == "transfer" or each.refresh is Refresh.LIVE else ()

        for dep in node.deps:
            for before in (graph.nodes[key] for key in sorted(reachable([dep], copied_from))):
                if before not in plan.steps or (
                    before.tool == "transfer" and graph.nodes[before.deps[0]] in plan.steps
                ):
                    continue
                if dep not in windowing.inputs:
                    due.update(survey.recent)
                    continue
                for number in self.windows.get(before, ()) if before.windows else ():
                    assert before.windows
                    due.update(
                        n
                        for n in windowing.overlapping(*before.windows.window(number))
                        if n in survey.numbers
                    )
                if before not in self.windows or before in self.follows:
                    self.follows[node] = dep
        self.windows[node] = sorted(due)
        return bool(due) or node in self.follows

    def _starts_from_production(self, node: Node) -> bool:
        """A branch's copy of production's table is adopted."""
        names, engine = self._run.names, self._run.workspace.engine(node.engine)
        is_new = node.key in names.cloned and node.key in self._observed.missing
        return is_new and engine.kind(names.production(node.key)) == "table"

    def describe(self, node: Node) -> str:
        parts = [node.windows.describe(self.windows[node])] if node.windows and self.windows.get(node) else []
        parts += [f"the windows that then change in {self.follows[node]}"] if node in self.follows else []
        return ", and ".join(parts)

    def notes(self, node: Node) -> Iterator[str]:
        assert node.windows
        state = self._states.get(node) or WindowState.of(self._observed.record(node).windows)
        return state.notes(node.key, node.windows)

    def estimate_bytes(self, node: Node) -> int | None:
        """From dry runs of some of the windows, evenly spread."""
        assert node.windows
        numbers, builder = self.windows.get(node, []), StepGroup.of(node).builder(self._run)
        sample = numbers[:: -(-len(numbers) // _MOST_DRY_RUNS) or 1]
        with suppress(EngineError):  # a query cannot be priced before its inputs exist
            sizes = [builder.estimate_bytes(node, Batch([node.windows.window(number)])) for number in sample]
            if sizes and None not in sizes:
                return sum(filter(None, sizes)) * len(numbers) // len(sample)
        return None
