"""Hands out a run's steps in an order that the graph allows."""

import threading
from collections import defaultdict
from graphlib import TopologicalSorter
from heapq import heappop, heappush

from pipelines.core.graph import Graph, Node, Step
from pipelines.core.planner import Plan
from pipelines.execution.builders import StepGroup


class StepQueue:
    """A step is ready once all before it have finished. Those that come after a failure are held back.

    It is safe from any thread.
    """

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._graph = graph
        self._lock = threading.RLock()
        self.pending = set(plan.may_run)
        self.held: dict[Step, Step] = {}  # each step that was not run, with the step that failed
        self._ready: set[Step] = set()
        self._heaps: dict[StepGroup, list[tuple[int, Step]]] = defaultdict(list)  # may list taken steps too
        self._failed: dict[Step, Step] = {}  # steps of this run that failed or were held back
        self._after_failure: dict[Step, Step] = {}  # those, and every step that comes after them
        # Steps outside the run take part too, as order and failure pass through them.
        self._sorter = TopologicalSorter(
            {step: (*graph.needs[step], *plan.after.get(step, ())) for step in graph.with_needs(self.pending)}
        )
        self._sorter.prepare()
        self._advance()

    @property
    def ready(self) -> list[Step]:
        with self._lock:
            return self._graph.in_order(self._ready)

    def pending_in(self, group: StepGroup) -> list[Step]:
        with self._lock:
            return [step for step in self.pending if StepGroup.of(step) == group]

    def take(self, step: Step) -> None:
        with self._lock:
            self._ready.remove(step)
            self.pending.remove(step)

    def take_next(self, group: StepGroup) -> Step | None:
        """Takes a group's first ready step, if it has one."""
        with self._lock:
            while self._heaps[group]:
                _, step = heappop(self._heaps[group])
                if step in self._ready:
                    self.take(step)
                    return step
            return None

    def finish(self, step: Step, *, ok: bool) -> None:
        with self._lock:
            if not ok:
                self._failed[step] = self._after_failure[step] = step
            self._sorter.done(step)
            self._advance()

    def _advance(self) -> None:
        while steps := self._sorter.get_ready():
            for step in steps:
                # A check judges the table that is there, so only this run's own failures stop it.
                causes = self._after_failure if isinstance(step, Node) else self._failed
                cause = next((causes[need] for need in self._graph.needs[step] if need in causes), None)
                if cause:
                    self._after_failure[step] = cause
                if step in self.pending and not cause:
                    self._ready.add(step)
                    heappush(self._heaps[StepGroup.of(step)], (self._graph.position[step], step))
                    continue
                if step in self.pending and cause:
                    self.pending.remove(step)
                    self.held[step] = self._failed[step] = cause
                self._sorter.done(step)
