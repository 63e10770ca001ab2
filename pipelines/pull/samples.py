"""Reads a sample of each table, such that the samples of tables that join still do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipelines.core.errors import EngineError, UnreachableError
from pipelines.core.graph import Relation
from pipelines.tools.transfer.bulk import Bulk, among, key_texts


@dataclass(eq=False)
class Sample:
    """The rows taken so far from one table. `bulk` reads it."""

    bulk: Bulk
    table: Relation
    size: int  # it has more rows only where its children need them
    first: pa.Table = field(init=False)  # the table's first rows, which are cheap to read
    rows: pa.Table = field(init=False)
    sought: dict[str, set[str]] = field(default_factory=dict)  # by column, the values whose rows it has
    failure: EngineError | None = None  # why it lacks rows that its children refer to

    def read(self, *, native: bool) -> None:
        schema = self.bulk.sample_schema(self.table, native=native)
        self.first = self.bulk.sample(self.table, schema, self.size) if self.size else schema.empty_table()
        self.rows = schema.empty_table()

    def add_matches(self, column: str, values: set[str]) -> bool:
        """Adds the rows that have these values. Returns whether there were any new ones."""
        wanted = values - self.sought.get(column, set()) - values_of(self.rows, column)
        found = among(self.first, column, wanted)
        is_whole = 0 < self.size > self.first.num_rows
        if not (is_whole or self.failure) and (rest := wanted - values_of(found, column)):
            try:
                found = pa.concat_tables([found, self.bulk.matching(self.table, found.schema, column, rest)])
            except UnreachableError:
                raise
            except EngineError as error:
                self.failure = error
        self.sought.setdefault(column, set()).update(wanted)
        self.rows = pa.concat_tables([self.rows, found])
        return bool(found.num_rows)

    def fill(self) -> None:
        """Makes up the sample's size with other rows."""
        others = self.first
        for column, values in self.sought.items():
            others = among(others, column, values, invert=True)
        self.rows = pa.concat_tables([self.rows, others.slice(0, max(self.size - self.rows.num_rows, 0))])


class Link(NamedTuple):
    """Each value of the child's column is in the parent's."""

    child: Sample
    column: str
    parent: Sample
    field: str


def values_of(rows: pa.Table, column: str) -> set[str]:
    """As text, since the two sides of a join may differ in type."""
    return set(pc.unique(key_texts(rows[column]).drop_null()).to_pylist())


def choose_rows(samples: Sequence[Sample], links: Sequence[Link]) -> None:
    """Fills children first, and gives their parents the rows that they refer to, at any depth."""
    unfilled = list(samples)
    while unfilled:
        waiting = {link.parent for link in links if link.child in unfilled and link.child is not link.parent}
        sample = next((each for each in unfilled if each not in waiting), unfilled[0])  # or they form a cycle
        unfilled.remove(sample)
        sample.fill()
        grown = [sample]
        while grown:
            child = grown.pop()
            for link in (each for each in links if each.child is child):
                if link.parent.add_matches(link.field, values_of(child.rows, link.column)):
                    grown.append(link.parent)
