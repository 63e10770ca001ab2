"""The dependencies that give way in a cycle: tables named by hand, and sources that their project builds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from pipelines.core.config import Config
from pipelines.core.cycles import in_cycles
from pipelines.core.graph import Check, Node, Relation
from pipelines.core.implicit import InputKind
from pipelines.core.naming import production_name

Link = tuple[str, str]  # the keys of a reader and of what it reads


def complete_dependencies(
    config: Config, nodes: Mapping[str, Node], checks: Mapping[str, Check]
) -> tuple[dict[str, Node], dict[str, Check]]:
    """Has each node depend on the assets that its SQL names. In a cycle, it reads what the last run left."""
    nodes, checks = dict(nodes), dict(checks)
    sources = {(key, source) for key, node in nodes.items() for source in node.own_sources}
    for key, later in _by_reader(in_cycles({key: node.deps for key, node in nodes.items()}, sources)).items():
        node = nodes[key]
        nodes[key] = replace(node, deps=_without(node.deps, later), reads_previous=later)
        for gate in node.gates:
            checks[gate] = replace(checks[gate], reads=_without(checks[gate].reads, later))
    named = dict.fromkeys(_named_by_hand(config, nodes))
    needs = {step.id: (*step.reads, *step.gates) for steps in (nodes, checks) for step in steps.values()}
    circular = _by_reader(in_cycles(needs, named))
    for key, others in _by_reader(named).items():
        node, later = nodes[key], circular.get(key, ())
        added = _without(others, later)
        nodes[key] = replace(
            node, deps=(*node.deps, *added), undeclared=added, reads_previous=(*node.reads_previous, *later)
        )
    return nodes, checks


def _named_by_hand(config: Config, nodes: Mapping[str, Node]) -> Iterator[Link]:
    by_name: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in nodes.values():
        by_name[node.engine, node.relation.name.lower()].append(node)
    for key, node in nodes.items():
        same_table = config.engines[node.engine].capabilities.same_table
        for table in (Relation(*read.subject) for read in node.implicit if read.kind is InputKind.ROWS):
            for other in by_name.get((node.engine, table.name.lower()), ()):
                is_new = other.key not in (key, *node.deps, *node.reads_previous)
                if is_new and same_table(production_name(config, other.engine, other.relation), table):
                    yield key, other.key


def _by_reader(links: Iterable[Link]) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for reader, read in sorted(links):
        found[reader] += (read,)
    return found


def _without(keys: Iterable[str], left_out: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(key for key in keys if key not in left_out)
