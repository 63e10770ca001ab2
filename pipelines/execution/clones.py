"""Starts a branch's incrementals and snapshots from production's rows, as a deployment would."""

from collections.abc import Iterable

from pipelines.core.builder import RunContext
from pipelines.core.errors import EngineError, PipelinesError, UsageError
from pipelines.core.graph import Node
from pipelines.core.planner import bound_views
from pipelines.core.records import Record
from pipelines.execution.outcomes import Outcomes

_CLONED = "cloned:"  # starts the `first_code` of a table whose oldest rows are production's


class ProductionClones:
    """Makes one run's clones. They come before a builder's session, which may list the tables only once."""

    def __init__(self, run: RunContext, outcomes: Outcomes) -> None:
        self._run = run
        self._outcomes = outcomes
        self._observed = outcomes.observed
        self._tried: set[Node] = set()
        self._errors: dict[Node, PipelinesError] = {}

    def make(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.key in self._run.names.cloned and node not in self._tried and self._is_due(node):
                self._tried.add(node)
                try:
                    self._clone(node)
                except (EngineError, UsageError) as error:
                    self._errors[node] = PipelinesError(
                        f"Production's table could not be copied for the branch to start from: {error}\n"
                        "To build it from scratch instead, run `pipelines build --full-refresh`."
                    )

    def raise_if_failed(self, node: Node) -> None:
        if node in self._errors:
            raise self._errors[node]

    def _origin(self, node: Node) -> str:
        return _CLONED + self._observed.graph.lineage_hashes[node.key]

    def _is_due(self, node: Node) -> bool:
        """Each edit starts over, since rows that the last edit wrote would hide what this one does."""
        record = self._observed.record(node)
        is_built = record.version and record.code == node.code_hash and node.key not in self._observed.missing
        is_of_other_code = record.first_code.startswith(_CLONED) and record.first_code != self._origin(node)
        return not self._run.refreshes(node) and (is_of_other_code or not is_built)

    def _clone(self, node: Node) -> None:
        names, outcomes = self._run.names, self._outcomes
        engine = self._run.workspace.engine(node.engine)
        source, table = names.production(node.key), names.relation(node.key)
        if engine.kind(source) != "table":
            return
        self._run.log(f"{node.key}: starting from a copy of production's {source}.")
        # The record goes first. Until a build is recorded, each run clones the table again.
        record = Record(first_code=self._origin(node))
        outcomes.recorder.write({node: record})
        outcomes.recorder.put(node, record, is_stored=True)
        with engine.transaction():
            if engine.capabilities.bound_views and (kind := engine.kind(table)):
                engine.check_droppable(
                    [name for at, name in names.schemas.items() if at.engine == node.engine]
                )
                engine.execute(f"DROP {kind.replace('_', ' ').upper()} {engine.render(table)} CASCADE")
            engine.clone(source, table)
        self._observed.missing.discard(node.key)
        for view in bound_views(names, [node.key]):
            outcomes.observer.note_if_dropped(self._observed, names.graph.nodes[view])
