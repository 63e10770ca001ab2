"""Implicit inputs: what a step reads besides its code and the assets that it depends on."""

import json
from collections.abc import Mapping
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple, Protocol

# In a version, what follows this changes with builds that had no new data or code, as for the clock.
_REPEAT = "+"
ANY_KEY = "*"  # in the path of a definition


class InputKind(StrEnum):
    """What an implicit input is. The comments give its subject, where a table is a `Relation`'s parts."""

    ROWS = "rows"  # a table
    EXISTS = "exists"  # a table
    COLUMNS = "columns"  # a table
    ASSET = "asset"  # the key of a dependency, whose rows a view's SQL was rendered from
    FILES = "files"  # SQL that reads local files
    FILE = "file"  # a local path or pattern, whose bytes count
    TABLES = "tables"  # a schema, and perhaps a database
    SCHEMAS = "schemas"  # the one schema that was looked for, if any
    CATALOG = "catalog"  # a query of the engine's catalog
    DEFINITION = "definition"  # a path into the step's project, such as a column's `meta`
    COMMENTS = "comments"  # the columns that get a comment, with "" for the table
    DATE = "date"  # a time zone, unless it is the engine's
    TIME = "time"


ABOUT_A_TABLE = (InputKind.ROWS, InputKind.EXISTS, InputKind.COLUMNS)
CLOCK = (InputKind.DATE, InputKind.TIME)
_NOT_DATA = (*CLOCK, InputKind.COMMENTS)
# An append is run again only for what can bring it new rows.
NO_NEW_ROWS = (*CLOCK, InputKind.COLUMNS, InputKind.DEFINITION)


class Input(NamedTuple):
    """One implicit input. A record holds its `name`, with the value that it had."""

    kind: InputKind
    subject: tuple[str, ...] = ()
    rendered: bool = False  # it was read to write the SQL, and not by the SQL

    @property
    def name(self) -> str:
        return json.dumps([self.kind, self.rendered, *self.subject], separators=(",", ":"))

    @property
    def passes_through_views(self) -> bool:
        """Whether a view shows its changes with no rebuild, so that it is an input of the view's readers."""
        return not self.rendered and self.kind in (InputKind.ROWS, InputKind.FILES, *CLOCK)

    def __str__(self) -> str:
        table = ".".join([*self.subject[2:], *self.subject[:2]])
        return {
            InputKind.ROWS: table,
            InputKind.EXISTS: f"whether {table} exists",
            InputKind.COLUMNS: f"the columns of {table}",
            InputKind.TABLES: f"the tables in {'.'.join(self.subject[::-1])}",
            InputKind.SCHEMAS: "the list of schemas",
            InputKind.CATALOG: "the result of its catalog query",
            InputKind.COMMENTS: "its descriptions",
            InputKind.DATE: "the date",
            InputKind.TIME: "the time",
        }.get(self.kind) or ".".join(self.subject)


@lru_cache(20_000)
def input_named(name: str) -> Input:
    kind, rendered, *subject = json.loads(name)
    return Input(InputKind(kind), tuple(subject), rendered)


class InputLog(Protocol):
    """Where a builder reports a step's implicit inputs."""

    def add(self, read: Input) -> None:
        """Call this before the input is read, so that a later change is noticed."""

    def discard(self, read: Input) -> None:
        """Takes back a table that the step itself writes."""

    def __contains__(self, read: object) -> bool:
        """False for one that was added and not kept, as when it is a dependency."""


class InputList(dict[Input, None]):
    """An `InputLog` that only keeps a list."""

    def add(self, read: Input) -> None:
        self[read] = None

    def discard(self, read: Input) -> None:
        self.pop(read, None)


def data_version(version: str) -> str:
    """The part of a version that changes only with data or code."""
    return version.partition(_REPEAT)[0]


def repeated_version(version: str, token: str) -> str:
    """A new version with the same `data_version`."""
    return f"{data_version(version)}{_REPEAT}{token}"


def data_inputs(inputs: Mapping[str, str], implicit: Mapping[str, str] | None) -> dict[str, str]:
    """A record's inputs, without what the clock and descriptions add to them."""
    kept = {
        name: value for name, value in (implicit or {}).items() if input_named(name).kind not in _NOT_DATA
    }
    return {name: data_version(value) for name, value in {**inputs, **kept}.items()}
