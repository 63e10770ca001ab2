"""Follows one column through the whole graph, up or down."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from pipelines.core.errors import UsageError
from pipelines.core.graph import Graph, reachable
from pipelines.core.lineage import OTHERS, ColumnId, TableLineage
from pipelines.core.naming import Names
from pipelines.core.workspace import WorkspaceView
from pipelines.lineage.tracer import Tracer


@dataclass
class Found:
    """The answer, and where it may be incomplete."""

    columns: list[ColumnId] = field(default_factory=list)  # nearest first
    gaps: dict[ColumnId, str] = field(default_factory=dict)  # what could not be traced, and why
    conditions: list[str] = field(default_factory=list)  # assets whose rows the column helps to choose


def search(workspace: WorkspaceView, names: Names, key: str, column: str, *, downstream: bool) -> Found:
    graph = names.graph
    tracer = Tracer(workspace, names)
    tables = tracer.trace(graph.downstream([key]) if downstream else [key])
    known = tracer.column_names(key)
    if known and not (spelt := _match(column, known)):
        raise UsageError(f"{key} has no column '{column}'. It has {', '.join(known)}.")
    start = ColumnId(key, spelt if known and spelt else column)
    found = (_downstream if downstream else _upstream)(graph, tables, start)
    position = {each: number for number, each in enumerate(graph.nodes)}
    direction = 1 if downstream else -1
    found.columns.sort(key=lambda each: (direction * position.get(each.key, -1), each))
    return found


def _match(column: str, names: Iterable[str]) -> str | None:
    """Prefers the exact spelling, as some engines tell letter cases apart."""
    return min((name for name in names if name.lower() == column.lower()), key=column.__ne__, default=None)


def _upstream(graph: Graph, tables: Mapping[str, TableLineage], start: ColumnId) -> Found:
    found = Found()

    def origins(column: ColumnId) -> Iterable[ColumnId]:
        if not (table := tables.get(column.key)):
            return ()
        name = _match(column.column, [*table.origins, *table.untraced]) or OTHERS
        if name in table.origins:
            return [
                each._replace(column=column.column) if name == OTHERS else each
                for each in table.origins[name]
            ]
        if graph.nodes[column.key].deps:  # a seed, say, is where its columns begin
            found.gaps[column] = table.untraced.get(name, "its query has no such column")
        return ()

    found.columns += reachable([start], origins) - {start}
    return found


def _downstream(graph: Graph, tables: Mapping[str, TableLineage], start: ColumnId) -> Found:
    readers: dict[tuple[str, str], list[tuple[ColumnId, ColumnId]]] = defaultdict(list)
    for key, table in tables.items():
        for name, origins in table.origins.items():
            for origin in origins:
                readers[origin.key, origin.column.lower()].append((origin, ColumnId(key, name)))

    def made_from(column: ColumnId) -> Iterator[ColumnId]:
        links = readers[column.key, column.column.lower()]
        spelt = _match(column.column, (origin.column for origin, _ in links))
        yield from (reader for origin, reader in links if origin.column == spelt)
        yield from (reader._replace(column=column.column) for _, reader in readers[column.key, OTHERS])

    touched = reachable([start], made_from)
    found = Found(list(touched - {start}))
    keys, in_lower_case = {each.key for each in touched}, {(key, name.lower()) for key, name in touched}
    for key, table in tables.items():
        if not keys.isdisjoint(graph.nodes[key].deps):
            found.gaps |= {ColumnId(key, name): why for name, why in table.untraced.items()}
        if any((each.key, each.column.lower()) in in_lower_case for each in table.conditions):
            found.conditions.append(key)
    return found
