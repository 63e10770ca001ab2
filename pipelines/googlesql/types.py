"""BigQuery's types, and the values that have them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Type:
    """A BigQuery type."""

    kind: str
    members: tuple["Type", ...] = ()  # an array's element, or a struct's fields
    names: tuple[str, ...] = ()  # of the fields; empty for one without a name
    # A stored timestamp without a zone: other tools write these for DATETIME and TIMESTAMP alike.
    naive: bool = False
    native: str = ""  # the engine's name for a BIGNUMERIC, or for a type that BigQuery lacks

    @property
    def element(self) -> "Type":
        return self.members[0]

    def contains(self, *kinds: str) -> bool:
        return self.kind in kinds or any(member.contains(*kinds) for member in self.members)

    def equivalent(self, other: "Type") -> bool:
        """Equal but for the names of fields."""
        same = (self.kind, self.native, len(self.members)) == (other.kind, other.native, len(other.members))
        return same and all(a.equivalent(b) for a, b in zip(self.members, other.members, strict=True))

    def stored_name(self, index: int) -> str:
        """A struct field's name on the engine, where names must be present and distinct."""
        name = self.names[index].lower()
        repeated = name in [earlier.lower() for earlier in self.names[:index]]
        return self.names[index] if name and not repeated else f"_field_{index + 1}"

    def __str__(self) -> str:
        if self.kind == "ARRAY":
            return f"ARRAY<{self.element}>"
        if self.kind == "STRUCT":
            fields = (f"{name} {type_}".strip() for name, type_ in zip(self.names, self.members, strict=True))
            return f"STRUCT<{', '.join(fields)}>"
        return self.native if self.kind == "OTHER" else self.kind


BOOL, INT64, NUMERIC, FLOAT64 = Type("BOOL"), Type("INT64"), Type("NUMERIC"), Type("FLOAT64")
STRING, BYTES, JSON = Type("STRING"), Type("BYTES"), Type("JSON")
DATE, TIME, DATETIME, TIMESTAMP = Type("DATE"), Type("TIME"), Type("DATETIME"), Type("TIMESTAMP")
NAIVE_TIMESTAMP = Type("DATETIME", naive=True)

NUMBERS = ("INT64", "NUMERIC", "FLOAT64")  # each widens to those after it
MOMENTS = ("DATE", "TIME", "DATETIME", "TIMESTAMP")
ORDERED = ("BOOL", "STRING", "BYTES", *NUMBERS, *MOMENTS)
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


# A DuckDB decimal of this precision, with more decimals than a NUMERIC, stands for a BIGNUMERIC.
BIG_PRECISION, BIG_SCALES = 37, range(10, 38)


def scale_of(bignumeric: Type) -> int:
    return int(bignumeric.native[:-1].partition(",")[2])


def array_of(element: Type) -> Type:
    return Type("ARRAY", (element,))


def struct_of(fields: Iterable[tuple[str, Type]]) -> Type:
    pairs = list(fields)
    return Type("STRUCT", tuple(type_ for _, type_ in pairs), tuple(name for name, _ in pairs))


@dataclass(frozen=True)
class Value:
    """An expression in the engine's SQL. It has the engine's form of `type`, and can be an operand."""

    sql: str
    type: Type
    name: str = ""
    literal: Any = None  # literals coerce more freely than other values
    untyped: bool = False  # NULL, or ERROR(): takes any type
    parts: tuple["Value", ...] | None = None  # of an array or struct constructor
    variable: str | None = None  # the script variable that this is
    text: str | None = None  # of a STRING, or as Latin-1 of BYTES, that is computed from literals alone

    @property
    def kind(self) -> str:
        return self.type.kind

    @property
    def constant(self) -> bool:
        if self.parts is not None:
            return all(part.constant for part in self.parts)
        return self.literal is not None or self.sql == NULL.sql

    def named(self, name: str) -> "Value":
        return replace(self, name=name)

    def at(self, sql: str) -> "Value":
        """The same value, read from somewhere else."""
        return Value(sql, self.type, self.name)


NULL = Value("CAST(NULL AS BIGINT)", INT64, untyped=True)
