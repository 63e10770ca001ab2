"""Which statements of a BigQuery script have a lasting effect."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from pipelines.sql.parser import parse_tokens
from pipelines.sql.scripts import Statement, statements
from pipelines.sql.statement import Action
from pipelines.sql.tokens import Token


class Write(NamedTuple):
    """A statement whose effect outlasts its script."""

    start: int
    end: int
    target: tuple[str, ...]  # the parts of its name, where a schema's ends with ""; empty if it is unknown
    name_start: int | None
    repeatable: bool  # a second run does no more than the first


@lru_cache(4096)
def writes(script: str) -> tuple[Write, ...]:
    return tuple(_writes(script))


def without_writes(script: str, keep: Callable[[Write], bool] = lambda write: False) -> str:
    """The script with only its variables, temporary objects and control flow."""
    for write in reversed(writes(script)):
        if not keep(write):
            script = f"{script[: write.start]}SELECT 1{script[write.end :]}"
    return script


def _writes(script: str) -> Iterator[Write]:
    temporary = set()
    for tokens in statements(script):
        found = parse_tokens(tokens, "bigquery")
        first = found.targets[0] if found.targets else None
        if not (first or found.problem or found.exports or found.runs_code):
            continue
        target = () if not first else (*first.parts, "") if first.kind == "SCHEMA" else first.parts
        if first and first.action is Action.CREATE_TEMPORARY and len(target) == 1:
            temporary.add(target)
        elif target not in temporary and not (len(target) == 2 and target[0].upper() == "_SESSION"):
            words = [token.word for token in tokens[:8]]
            allows_for_it = words[1:3] == ["OR", "REPLACE"] or "EXISTS" in words
            repeatable = words[0] == "CREATE" and allows_for_it and "PROCEDURE" not in words
            name_start = first.token.start if first and first.token else None
            yield Write(tokens[0].start, tokens[-1].end, target, name_start, repeatable)


def target_of(statement: Statement, dialect: str = "bigquery") -> Token | None:
    """The name of what a statement writes. Its first few tokens are enough."""
    return next((target.token for target in parse_tokens(statement, dialect).targets), None)
