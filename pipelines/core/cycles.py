"""Drops the dependencies that are only wished for, where they would form a cycle."""

from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from pipelines.core.graph import Id


def in_cycles(needs: Mapping[Id, Iterable[Id]], optional: Collection[tuple[Id, Id]]) -> set[tuple[Id, Id]]:
    """The pairs of `optional` to leave out. A pair's first needs its second, even if `needs` omits that."""
    left = {reader: dict.fromkeys(read) for reader, read in needs.items()} if optional else {}
    for reader, read in optional:
        left.setdefault(reader, {})[read] = None
    dropped: set[tuple[Id, Id]] = set()
    while True:
        try:
            TopologicalSorter(left).prepare()
            return dropped
        except CycleError as error:
            found = [(reader, read) for read, reader in pairwise(error.args[1]) if (reader, read) in optional]
        if not found:  # linking reports such a cycle
            return dropped
        for reader, read in found:
            dropped.add((reader, read))
            del left[reader][read]
