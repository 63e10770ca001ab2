"""Hands the windows that a model rebuilt to the transfers that copy it, so that they compare only those."""

from collections.abc import Collection
from datetime import datetime

from pipelines.core.builder import RunContext
from pipelines.core.graph import Node
from pipelines.core.hints import Ranges
from pipelines.core.naming import columns_named
from pipelines.core.observation import Observation
from pipelines.core.windows import ranges


class ChangedWindows:
    """Make it before a build. It acts only in a quick run, so an exact look finds what a hook wrote."""

    def __init__(self, run: RunContext, observed: Observation, node: Node) -> None:
        self._run = run
        self._node = node
        graph, engine = observed.graph, run.workspace.config.engines[node.engine]
        is_large = observed.is_quick and node.key in observed.hints and engine.capabilities.transactions
        children = (graph.nodes[key] for key in graph.children[node.key] if is_large)
        self._transfers = [
            child
            for child in children
            if child.tool == "transfer" and observed.record(child).inputs == observed.inputs(child)
        ]

    def by_transfer(self, numbers: Collection[int]) -> dict[Node, Ranges]:
        node, windowing = self._node, self._node.windows
        if not (self._transfers and numbers and windowing):
            return {}
        engine = self._run.workspace.engine(node.engine)
        columns = engine.columns(self._run.names.relation(node.key))
        found = columns_named([windowing.column], columns)
        kind = columns[found[0]].lower() if found else ""
        if not found or not (kind.startswith("timestamp") or (kind == "date" and windowing.size != "hour")):
            return {}

        def text(moment: datetime) -> str:
            local = moment.date() if kind == "date" else moment.replace(tzinfo=None)
            return str(moment if engine.signals.is_instant(kind) else local)

        bounds = [
            (text(start), text(end)) for start, end in (windowing.window(*run) for run in ranges(numbers))
        ]
        return dict.fromkeys(self._transfers, Ranges(found[0], bounds))
