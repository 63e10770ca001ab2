"""Sorts a warehouse's column types into families, and hashes rows with dbt's cross-database macros."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pipelines.core.graph import Relation

if TYPE_CHECKING:
    from pipelines.engines.adapter.engine import AdapterEngine

_HASH_DIGITS = 13  # which keeps a hash under a transfer's HASH_LIMIT
# Patterns for a type's name without its size, in lower case. The first that matches wins.
_FAMILIES = {
    "boolean": "bool(ean)?",
    "integer": r"(tiny|small|medium|big|byte)?int(eger|\d+)?|long|short|byte",
    "float": r"float\d*|double( precision)?|real",
    "decimal": "decimal|numeric|number",
    "text": r"n?(var)?char(acter)?( varying|2)?|text|string|bpchar",
    "binary": "(var)?binary|bytea|bytes|blob",
    "date": "date",
    "instant": r"timestamp( with (local )?time zone|_?l?tz)",
    "timestamp": r"timestamp( without time zone|_?ntz)?|datetime2?",
    "time": "time( without time zone)?",
    "json": "jsonb?|variant|super",
    "nested": "(array|map|row|struct|object)\\b.*",
}


class Column(NamedTuple):
    """A column, with its name as the warehouse stores it."""

    name: str
    type: str
    family: str  # a key of `_FAMILIES`, "float32" or "other"

    @property
    def size(self) -> list[int]:
        """The precision and scale, as far as the type gives them."""
        match = re.search(r"\(([\d, ]+)\)", self.type)
        return [int(number) for number in match[1].split(",")] if match else []


def columns_of(engine: "AdapterEngine", relation: Relation) -> list[Column]:
    return described(engine, engine.client.columns(engine.stored(relation)))


def described(engine: "AdapterEngine", types: Mapping[str, str]) -> list[Column]:
    def family(type_: str) -> str:
        bare = " ".join(re.sub(r"\([\d, ]*\)", " ", type_.lower()).split())
        if engine.traits.like_postgres and bare == "array":
            return "other"
        found = (name for name, pattern in _FAMILIES.items() if re.fullmatch(pattern, bare))
        return engine.traits.families.get(bare) or next(found, "other")

    return [Column(name, type_, family(type_)) for name, type_ in types.items()]


def as_text(engine: "AdapterEngine", column: Column) -> str:
    template = engine.traits.as_text.get(column.family, f"CAST({{}} AS {engine.text_type})")
    return template.format(engine.quote_exactly(column.name))


def row_hash(engine: "AdapterEngine", columns: Sequence[Column]) -> str:
    """SQL for a whole number of at most 13 digits."""
    if template := engine.traits.row_hash:
        values = (
            as_text(engine, c) if c.family == "nested" else engine.quote_exactly(c.name) for c in columns
        )
        listed = ", ".join(f"{value}, {value} IS NULL" for value in values)  # Spark's function skips a NULL
        return f"ABS(MOD({template.format(listed)}, {10**_HASH_DIGITS}))"
    parts = []
    for text in (as_text(engine, column) for column in columns):
        # With its length before it, no value can pass for a part of its neighbour.
        length = f"CAST({engine.macro('length', text)} AS {engine.text_type})"
        parts.append(f"COALESCE({engine.macro('concat', (length, repr(':'), text))}, '-')")
    digest = engine.macro("hash", engine.macro("concat", (*parts, "''")))
    # No way to read hexadecimal is portable, so letters become digits. That leaves about 41 bits.
    digits = f"LOWER(SUBSTRING({digest}, 1, {_HASH_DIGITS}))"
    for digit, letter in enumerate("abcdef"):
        digits = f"REPLACE({digits}, '{letter}', '{digit}')"
    return f"CAST({digits} AS {engine.macro('type_bigint')})"
