"""What names mean at each point in a query.

A SELECT becomes nested layers: rows, groups, windows, result. Every column of every layer has a name of
its own, so the engine never has a name to resolve, and expressions only ever read plain columns.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sqlglot import exp

from pipelines.googlesql.catalog import Catalog, Path
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.positions import Positions
from pipelines.googlesql.structs import make_struct
from pipelines.googlesql.types import NUMBERS, STRING, Value
from pipelines.googlesql.writer import Writer, is_constant, is_volatile

Found = tuple[Value, Path]  # a value, and the fields still to be read from it
Lookup = Callable[[Path], Found | None]


@dataclass
class FromItem:
    """One item of a FROM clause."""

    columns: list[Value]
    row: Value | None = None  # of a value table, such as UNNEST
    # For `project.dataset.table` in one pair of backticks, the table's name. A column of that name hides it.
    short_name: str = ""
    hidden: list[Value] = field(default_factory=list)  # its own pseudo-columns


def named(values: list[Value], name: str) -> Value | None:
    """The one value with this name, in any case, or None."""
    found = [value for value in values if value.name.lower() == name.lower()]
    if len(found) > 1:
        raise InvalidError(f"Column name {name} is ambiguous.")
    return found[0] if found else None


class Elements(NamedTuple):
    """Some of an array's elements, which DuckDB's list functions find far faster than a join does."""

    array: str
    name: str
    where: str = "TRUE"
    limit: int = 0  # 0 for no limit
    selected: str = ""


@dataclass
class Rows:
    """A FROM clause."""

    w: Writer
    sql: str
    columns: list[Value] = field(default_factory=list)  # those of SELECT *
    ranges: dict[str, FromItem] = field(default_factory=dict)
    hidden: list[Value] = field(default_factory=list)  # pseudo-columns, such as _TABLE_SUFFIX
    position: str | None = None  # of each row, if the rows come from an array: see `positions`
    depth: str | None = None  # the column that counts iterations, if the rows are a recursive CTE's
    elements: Elements | None = None

    def item(self, path: Path) -> FromItem | None:
        """The item that the first part of a path names."""
        name = path[0].lower()
        if name in self.ranges:
            return self.ranges[name]
        items = [item for item in self.ranges.values() if item.short_name == name]
        hiding = [column for column in self.columns if column.name.lower() == name] if items else []
        if len(items) != 1 or any(not path[1:] or column.kind in ("STRUCT", "JSON") for column in hiding):
            return None
        return items[0]

    def lookup(self, path: Path) -> Found | None:
        if item := self.item(path):
            if path[1:] and (column := named(item.columns + item.hidden, path[1])):
                return column, path[2:]
            if path[1:] and not item.row:
                raise InvalidError(f"Name {path[1]} not found inside {path[0]}.")
            return item.row or replace(make_struct(self.w, item.columns), parts=None), path[1:]
        column = named(self.columns, path[0]) or named(self.hidden, path[0])
        return (column, path[1:]) if column else None


class Layer:
    """The columns that one level of a query computes."""

    def __init__(self, w: Writer) -> None:
        self._w = w
        self._names: dict[str, str] = {}
        self.columns: list[str] = []
        self.names: list[str] = []

    def add(self, sql: str, hint: str = "") -> str:
        if sql not in self._names or is_volatile(sql):
            self._names[sql] = self._w.fresh(hint)
            self.names.append(self._names[sql])
            self.columns.append(f"{sql} AS {self._names[sql]}")
        return self._names[sql]

    def __str__(self) -> str:
        return ", ".join(self.columns) or f"1 AS {self._w.fresh()}"


@dataclass
class Grouping:
    """A GROUP BY: its keys, the layer that computes its inputs, and the layer of its aggregates."""

    before: "Context"  # in which keys are read
    arguments: "Context"  # in which the arguments of aggregates are read
    rows: Rows
    inputs: Layer
    aggregates: Layer
    keys: dict[Hashable, Value] = field(default_factory=dict)  # by the shape of their expressions
    key_nodes: set[type] = field(default_factory=set)
    key_inputs: dict[str, str] = field(default_factory=dict)  # each key's column among the inputs
    filter: str | None = None  # an input that chooses the rows for aggregates, in a PIVOT

    def lookup(self, path: Path) -> Found | None:
        found = self.rows.lookup(path)
        if found and not (found := self.regroup(found) or self._in_grouped_row(found)):
            raise InvalidError(f"{'.'.join(path)} is neither grouped nor aggregated.")
        return found

    def _in_grouped_row(self, found: Found) -> Found | None:
        """As in `SELECT p.key FROM UNNEST(params) p GROUP BY p`."""
        column, fields = found
        rows = [item.row for item in self.rows.ranges.values() if item.row and column in item.columns]
        return self.regroup((rows[0], (column.name, *fields))) if rows else None

    def regroup(self, found: Found) -> Found | None:
        value, fields = found
        for depth in range(len(fields) + 1):
            if key := self.keys.get(path_shape((value, fields[:depth]))):
                return key, fields[depth:]
        return None


def path_shape(found: Found) -> Hashable:
    return (found[0].sql, *(name.lower() for name in found[1]))


class Windows(NamedTuple):
    """The two layers of window functions: their arguments, then the functions themselves."""

    inputs: Layer
    results: Layer
    position: str | None = None  # of the rows that they read


class Cte(NamedTuple):
    """A WITH subquery that is in scope."""

    sql: str
    columns: list[Value]
    value_table: bool = False
    position: str | None = None  # the name of its position column
    counts_depth: bool = False  # it has an extra last column that counts iterations
    recursing: bool = False  # is being read by its own definition


@dataclass(frozen=True)
class Context:
    """What an expression can see: columns, CTEs, variables and the enclosing GROUP BY. Always named `cx`."""

    w: Writer
    catalog: Catalog
    translate_query: Callable[["Context", exp.Expr], "Query"]  # lets a FROM clause recurse into a subquery
    positions: Positions  # shared by the whole statement
    lookups: tuple[Lookup, ...] = ()  # innermost first
    ctes: Mapping[str, Cte] = field(default_factory=dict)
    grouping: Grouping | None = None
    windows: Windows | None = None
    named_windows: Mapping[str, exp.Window] = field(default_factory=dict)
    anchor: str | None = None  # any column of the current row, for SQL that must be evaluated for each row
    calling: tuple[str, ...] = ()  # the temporary functions being expanded
    # Shared by the whole statement. For each stored table that it reads: the SQL of each column, by alias.
    table_columns: list[dict[str, str]] = field(default_factory=list)

    def inside(self, lookup: Lookup, **changes: Any) -> "Context":
        return replace(self, lookups=(lookup, *self.lookups), **changes)

    def over(self, rows: Rows) -> "Context":
        return self.inside(rows.lookup, anchor=rows.columns[0].sql if rows.columns else self.anchor)

    def nested(self) -> "Context":
        return replace(self, grouping=None, windows=None, named_windows={})

    def find(self, path: Path) -> Found | None:
        for lookup in self.lookups:
            if found := lookup(path):
                return found
        if not self.calling and (type_ := self.catalog.variable_type(path[0])):
            name = path[0].lower()
            return Value(self.w.cast(f"\0variable:{name}\0", type_), type_, variable=name), path[1:]
        return None

    def known_text(self, value: Value) -> str | None:
        """A value's text, if it is known before the statement runs."""
        if value.variable:
            return self.catalog.variable_text(value.variable)
        return value.text if value.literal is None else str(value.literal)

    def required_text(self, value: Value, what: str) -> str:
        known = self.known_text(value)
        if known is None and value.kind in ("STRING", *NUMBERS) and is_constant(value.sql):
            known = self.catalog.constant_text(self.positions.written(self.w.cast(value.sql, STRING)))
        if known is None:
            raise UnsupportedError(f"{what} that is NULL, or is not a constant,")
        return known


@dataclass
class Query:
    """A translated query, as `{prefix}SELECT {columns} {rest}`.

    The parts are kept apart so that a caller can convert the columns without losing the order of the rows.
    """

    columns: list[Value]
    rest: str
    prefix: str = ""
    value_table: bool = False
    position: str | None = None
    depth: str | None = None
    elements: Elements | None = None
    sorted: bool = False  # `rest` ends with ORDER BY or LIMIT

    def in_order(self) -> "Query":
        """The query with its rows sorted by their position, unless it gives an order itself."""
        if self.sorted or not self.position:
            return self
        return replace(self, rest=f"{self.rest} ORDER BY {self.position}", sorted=True)

    def sql(
        self, columns: list[Value] | None = None, names: list[str] | None = None, marker: str = ""
    ) -> str:
        """`marker` stands for a position column."""
        items = [column.sql for column in columns or self.columns]
        aliases = names or [f'"#c{index}"' for index in range(len(items))]
        selected = ", ".join(f"{item} AS {alias}" for item, alias in zip(items, aliases, strict=True))
        return f"{self.prefix}SELECT {selected}{marker} {self.rest}"
