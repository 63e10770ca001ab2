"""What is known of where a table's columns come from, and what a tool must supply to find out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pipelines.core.graph import Node, Relation
from pipelines.core.secrets import redact

OTHERS = "*"  # stands for the columns that are not listed by name


class Untraceable(Exception):
    """The message says why, as the end of a sentence about the asset."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class ColumnId(NamedTuple):
    """A column of an asset."""

    key: str
    column: str


@dataclass
class TableLineage:
    """One asset's columns. `origins` maps OTHERS to a table whose other columns it takes unchanged."""

    origins: dict[str, set[ColumnId]] = field(default_factory=dict)  # what each column's value is made from
    untraced: dict[str, str] = field(default_factory=dict)  # columns whose origins are unknown, and why
    conditions: set[ColumnId] = field(default_factory=set)  # what it filters, joins, groups or sorts by

    @property
    def names(self) -> list[str] | None:
        """All its columns, if they are known."""
        names = [*self.origins, *self.untraced]
        return None if OTHERS in names else names


class Queries(NamedTuple):
    """The SQL that gives an asset's rows."""

    texts: Sequence[str]  # the first decides the columns; an incremental has a second for later builds
    dialect: str  # sqlglot's name for it
    key_of: Callable[[Relation], str]  # the asset key of a table, from its name in this SQL
    added: Sequence[str] = ()  # columns that the tool adds to those of the query


class Renderer(Protocol):
    """Gives the SQL of a project's assets, and sends nothing to an engine."""

    def queries(self, node: Node, columns_of: Callable[[str], Mapping[str, str]]) -> Queries:
        """`columns_of` gives a built table's columns and types, by key. Both may raise Untraceable."""
