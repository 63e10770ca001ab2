"""Signals for large tables that have had only a quick look.

An exact look stores the table's signal with its hint. While the hint stays the same, a quick look takes that
signal. Otherwise it makes one from the hint, which every process makes alike. What is built on such an
estimate is recorded as `estimated`, and is out of date at the next exact look.
"""

import json
from contextlib import suppress

from pipelines.core.engine import Engine
from pipelines.core.errors import EngineError
from pipelines.core.graph import Node, Refresh, adds_again, reachable
from pipelines.core.naming import Names
from pipelines.core.observation import Observation
from pipelines.core.workspace import WorkspaceView

# Any other kind, such as a team's Python or its own materialization, may append or send a message.
_KNOWN = {"table", "incremental", "snapshot", "materialized_view", "transfer"}


def can_build_on_estimate(names: Names, key: str) -> bool:
    """Whether building a table's readers once more, after an exact look, is both harmless and cheap."""
    graph, nodes = names.graph, names.graph.nodes
    if any(adds_again(nodes[below]) for below in graph.downstream([key])):
        return False
    # A keyed transfer that finds nothing more to copy keeps its version, so its readers do not run again.
    keyed = {each for each, transfer in names.config.transfers.items() if transfer.key}
    repeated = reachable([key], lambda k: [child for child in graph.children[k] if child not in keyed])
    if any(_runs_own_code(nodes[below]) for below in repeated - {key}):
        return False
    shown_by = reachable([key], graph.views_of)
    readers = {nodes[child] for each in shown_by for child in graph.children[each] if child not in shown_by}
    # A copy that follows its cursor can show part of a commit. A reader that goes on from its own highest
    # value would then skip the rest for good.
    below_copies = (nodes[below] for below in graph.downstream({node.key for node in readers} & keyed))
    if any(_runs_own_code(node) or (node.keeps_history and not node.windows) for node in below_copies):
        return False
    # Only a scan can show that a transfer's source still has the rows that its checks saw.
    return all(node.incremental or (node.key in keyed and not graph.source_checks[node]) for node in readers)


def _runs_own_code(node: Node) -> bool:
    return node.refresh is not Refresh.LIVE and node.kind not in _KNOWN


class Estimates:
    """Reads and writes the records named `look:KEY`."""

    def __init__(self, workspace: WorkspaceView, names: Names) -> None:
        self._workspace = workspace
        self._names = names

    def signal(self, key: str, token: str) -> str:
        stored_token, signal = self._read(key)
        return signal if stored_token == token else f"hint {token}"

    def store_exact_looks(self, observed: Observation) -> None:
        for key in observed.hints.keys() & observed.signals.keys() - observed.estimated:
            look = [observed.hints[key].token, observed.signals[key]]
            if observed.graph.nodes[key].watched and self._read(key) != look:
                engine = self._engine(key)
                with suppress(EngineError):  # that costs one needless run, which stores it
                    body = json.dumps({"format": 2, "look": look})
                    engine.records.write(self._names.state_schema(engine.name), {f"look:{key}": body})

    def _read(self, key: str) -> list[str]:
        engine = self._engine(key)
        with suppress(EngineError):
            for body in engine.records.read(self._names.state_schema(engine.name), [f"look:{key}"]).values():
                return json.loads(body)["look"]
        return ["", ""]

    def _engine(self, key: str) -> Engine:
        """A reader's engine, since we may have no right to write to the table's own."""
        graph = self._names.graph
        own, readers = graph.nodes[key].engine, {graph.nodes[child].engine for child in graph.children[key]}
        return self._workspace.engine(own if own in readers else min(readers, default=own))
