"""Works out assets' lineage, parents first, and uses what is stored wherever that still holds."""

from collections.abc import Collection, Mapping
from functools import cache, partial

from pipelines.core.cancellation import stop_if_cancelled
from pipelines.core.config import Config
from pipelines.core.errors import EngineError, PipelinesError
from pipelines.core.graph import PYTHON, Graph, Node, Relation
from pipelines.core.lineage import OTHERS, ColumnId, Queries, TableLineage, Untraceable
from pipelines.core.naming import Names
from pipelines.core.workspace import WorkspaceView
from pipelines.lineage.store import Entry, code_of, store_entries, stored_entries, stored_entry


def without_lineage(config: Config, graph: Graph, keys: Collection[str]) -> list[str]:
    """Those of some assets whose present code has not been traced, or not in full."""
    made_from_others = (key for key in keys if graph.nodes[key].deps and graph.nodes[key].has_table)
    entries = {
        key: stored_entry(config, graph, key) for key in made_from_others if not graph.nodes[key].external
    }
    return [key for key, entry in entries.items() if not (entry and entry.complete)]


def trace_new_code(workspace: WorkspaceView, names: Names, keys: Collection[str]) -> None:
    if wanted := without_lineage(workspace.config, names.graph, keys):
        Tracer(workspace, names).trace(wanted)


class Tracer:
    """Asks the engines only for the columns of tables whose code does not tell them, such as sources."""

    def __init__(self, workspace: WorkspaceView, names: Names) -> None:
        self._workspace = workspace
        self._names = names
        self._graph = names.graph
        self._entries: dict[str, Entry] = {}
        self._keys_in_lower_case = {key.lower(): key for key in self._graph.nodes}
        self._renderer = cache(lambda project: workspace.project(project).renderer())
        self._built_columns = cache(self._read_columns)

    def trace(self, keys: Collection[str]) -> dict[str, TableLineage]:
        """The lineage of `keys` and of their ancestors, leaving out sources."""
        config, graph = self._workspace.config, self._graph
        wanted, stored, new = graph.upstream(keys), stored_entries(config), {}
        for key, node in graph.nodes.items():
            if key in wanted and not node.external:
                stop_if_cancelled()
                if not (key in stored and self._holds(node, stored[key])):
                    new[key] = self._trace(node)
                self._entries[key] = new.get(key) or stored[key]
        if new:
            store_entries(config, graph, new)
        return {key: entry.lineage for key, entry in self._entries.items()}

    def column_names(self, key: str) -> list[str] | None:
        """As the traced code has them, or else as the engine does. None if neither tells."""
        traced = self._entries[key].lineage.names if key in self._entries else None
        return traced or list(self._built_columns(key)) or None

    def _read_columns(self, key: str) -> Mapping[str, str]:
        node = self._graph.nodes.get(key)
        if node and not node.has_table:
            return {}
        try:
            engine = self._workspace.engine(node.engine if node else key.partition("/")[0])
            return engine.columns(self._names.relation(key))
        except EngineError:
            return {}

    def _holds(self, node: Node, entry: Entry) -> bool:
        return (
            entry.complete
            and entry.code == code_of(self._graph, node.key)
            and all(self.column_names(key) == names for key, names in entry.names_read.items())
            and all(self._built_columns(key) == types for key, types in entry.types_read.items())
        )

    def _trace(self, node: Node) -> Entry:
        names_read: dict[str, list[str] | None] = {}
        types_read: dict[str, Mapping[str, str]] = {}

        def built_columns(key: str) -> Mapping[str, str]:
            types_read[key] = self._built_columns(key)
            if not types_read[key]:
                raise Untraceable(f"its Jinja asks for the columns of {key}, which cannot be read yet")
            return types_read[key]

        try:
            if node.tool == "transfer":
                [source] = node.deps
                names_read[source] = names = self.column_names(source)
                lineage = TableLineage({name: {ColumnId(source, name)} for name in names or [OTHERS]})
            elif node.tool == PYTHON or not node.project:
                raise Untraceable("it is a Python asset")
            elif not node.has_table:
                raise Untraceable("it makes no table")
            else:
                queries = self._renderer(node.project).queries(node, built_columns)
                lineage = self._trace_queries(node, queries, names_read)
        except (Untraceable, PipelinesError) as error:
            lineage = TableLineage(untraced={OTHERS: str(error)})
        nodes = self._graph.nodes
        unknown = [key for key, found in (*names_read.items(), *types_read.items()) if not found]
        complete = not any(key in nodes and nodes[key].has_table for key in unknown)
        return Entry(code_of(self._graph, node.key), lineage, names_read, types_read, complete)

    def _trace_queries(
        self, node: Node, queries: Queries, names_read: dict[str, list[str] | None]
    ) -> TableLineage:
        from pipelines.lineage.query import trace_query  # sqlglot is slow to import

        def table(own_names: list[str] | None, relation: Relation) -> tuple[str, list[str] | None]:
            key = queries.key_of(relation)
            key = key if key in self._graph.nodes else self._keys_in_lower_case.get(key.lower(), key)
            if key == node.key:
                return key, own_names
            names_read[key] = self.column_names(key)
            return key, names_read[key]

        lineage = trace_query(queries.texts[0], queries.dialect, partial(table, None))
        for text in queries.texts[1:]:
            later = trace_query(text, queries.dialect, partial(table, lineage.names))
            lineage.untraced |= later.untraced
            lineage.conditions |= later.conditions
            for name, origins in later.origins.items():
                lineage.origins.setdefault(name, set()).update(origins - {ColumnId(node.key, name)})
        lineage.untraced |= dict.fromkeys(queries.added, f"{node.tool} adds this column itself")
        lineage.origins = {
            name: found for name, found in lineage.origins.items() if name not in lineage.untraced
        }
        return lineage
