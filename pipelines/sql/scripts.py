"""Splits BigQuery scripts into statements, and joins them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from pipelines.sql.tokens import Token, tokenize

_BARE_OPENERS = ("BEGIN", "ELSE", "LOOP", "REPEAT")
_OPENERS_WITH_A_CONDITION = ("IF", "ELSEIF", "CASE", "WHEN", "EXCEPTION", "WHILE", "FOR")

Statement = Sequence[Token]


def statements(sql: str) -> Iterator[Statement]:
    """Each simple statement, without the IF, BEGIN or loop that it may be the first of."""
    return statements_among(tokenize(sql))


def statements_among(tokens: Iterable[Token]) -> Iterator[Statement]:
    pending: list[Token] = []
    for token in [*tokens, *tokenize(";")]:
        # A procedure's heading runs straight into the first statement of its body.
        in_procedure = token.word == "BEGIN" and any(before.word == "PROCEDURE" for before in pending[:4])
        if token.text != ";" and not (in_procedure and not token.depth):
            pending.append(token)
            continue
        if statement := _without_openers(pending):
            yield statement
        pending = []


def _without_openers(tokens: list[Token]) -> list[Token]:
    while tokens:
        following = tokens[1].word if len(tokens) > 1 else ""
        if following == ":":  # a label
            tokens = tokens[2:]
        elif tokens[0].word in _BARE_OPENERS and following not in ("TRANSACTION", ""):
            tokens = tokens[1:]
        elif tokens[0].word in _OPENERS_WITH_A_CONDITION and (end := _end_of_condition(tokens)):
            tokens = tokens[end:]
        else:
            break
    return tokens


def _end_of_condition(tokens: list[Token]) -> int | None:
    open_cases = 0
    for place, token in enumerate(tokens[1:], 2):
        open_cases += (token.word == "CASE") - (token.word == "END")
        if token.word in ("THEN", "DO") and not (open_cases or token.depth):
            return place
    return None


@lru_cache(4096)
def split_query(sql: str) -> tuple[str, str]:
    """A query, fit to go in parentheses, and any statements that its author put after it."""
    tokens = tokenize(sql)
    end = next((place for place, token in enumerate(tokens) if token.text == ";"), len(tokens))
    query = sql[: tokens[end].start] if end < len(tokens) else sql
    return query.strip() + "\n", sql[tokens[end].end :] if end + 1 < len(tokens) else ""


@lru_cache(4096)
def terminated(sql: str) -> str:
    """`sql` with a semicolon after its last statement, or nothing if it has none."""
    tokens = tokenize(sql)
    while tokens and tokens[-1].text == ";":
        tokens.pop()
    return f"{sql[: tokens[-1].end].strip()};\n" if tokens else ""


def script_of(*parts: str) -> str:
    return "".join(map(terminated, parts))
