"""Which sources a pull copies, where each is in the other environment, and which of them join."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from pipelines.core.graph import Graph, Node
from pipelines.workspace import Workspace


class Join(NamedTuple):
    """A `relationships` test between two sources, which are given by their keys."""

    child: str
    column: str
    parent: str
    field: str


def is_source(node: Node) -> bool:
    return node.external and node.has_table and node.kind != "blank"


def sources_of(graph: Graph, keys: Collection[str], checks: Collection[str]) -> set[str]:
    """The sources among and above these assets, and those that these checks read."""
    read = {key for check in checks if check in graph.checks for key in graph.checks[check].reads}
    return {key for key in graph.upstream({*keys, *read}) if is_source(graph.nodes[key])}


def counterparts(here: Graph, there: Graph) -> dict[str, str]:
    """Each source's key in the other environment. A project may name a source by its target or its vars."""
    by_id = {(node.project, node.native_id): key for key, node in there.nodes.items() if node.native_id}
    return {
        key: by_id.get((node.project, node.native_id), key)
        for key, node in here.nodes.items()
        if is_source(node)
    }


def joins_in(workspace: Workspace) -> Iterator[Join]:
    graph = workspace.graph
    for check in graph.checks.values():
        if check.joins and all(is_source(graph.nodes[key]) for key in check.reads):
            yield Join(*check.joins)
