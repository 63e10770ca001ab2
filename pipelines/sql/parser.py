"""Parses a script into statements, each with what it changes."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache

from pipelines.sql.grammar import Grammar
from pipelines.sql.queries import IRREVERSIBLE_FUNCTIONS, QUERY_STARTS, ROW_VERBS
from pipelines.sql.reader import NotUnderstood, Reader
from pipelines.sql.scripts import statements_among
from pipelines.sql.statement import Statement
from pipelines.sql.tokens import STANDARD, Token, scan, syntax_of, tokenize

_LONGEST_CACHED = 50_000  # characters; a seed's INSERT is far longer, and is sent once
# All that lets a query write, wherever in it. It is looked for in lower-case text, strings and comments too.
_SIGNIFICANT = re.compile(
    rf";|\b(?:insert|update|delete|merge|into|copy|truncate|nextval|setval|dblink|{IRREVERSIBLE_FUNCTIONS})\b"
)
_MARGIN = 40  # tokens that are read past the last such word, to cover the name that it applies to


def parse(script: str, dialect: str) -> tuple[Statement, ...]:
    """Never raises: a statement that is outside the grammar has a `problem`."""
    return (_cached if len(script) <= _LONGEST_CACHED else _parse)(script, dialect)


def parse_tokens(tokens: Sequence[Token], dialect: str) -> Statement:
    """What one statement changes. The result has no text."""
    _read(statement := Statement("", tokens[0].start, 0), tokens, dialect, is_cut_short=False)
    return statement


def _parse(script: str, dialect: str) -> tuple[Statement, ...]:
    tokens, is_cut_short = _leading_tokens(script, dialect)
    found = _statements(script, dialect, tokens, is_cut_short)
    if is_cut_short and found[-1].problem:  # the cut may have come in the middle of a clause
        return _statements(script, dialect, tokenize(script, syntax_of(dialect)), is_cut_short=False)
    return found


def _statements(script: str, dialect: str, tokens: list[Token], is_cut_short: bool) -> tuple[Statement, ...]:
    groups = list(statements_among(tokens) if dialect == "bigquery" else _split(tokens))
    starts = [0, *(token.end for token in tokens if token.text == ";")]
    found = []
    for group in groups:
        start = starts[bisect_right(starts, group[0].start) - 1]
        is_open = is_cut_short and group is groups[-1]
        end = len(script) if is_open else group[-1].end
        found.append(statement := Statement(script[start:end], start, group[0].start - start))
        _read(statement, group, dialect, is_open)
    return tuple(found)


_cached = lru_cache(1024)(_parse)


def _read(statement: Statement, tokens: Sequence[Token], dialect: str, is_cut_short: bool) -> None:
    def is_a_read(sql: str) -> bool:
        return not any(s.targets or s.exports or s.problem or s.runs_code for s in parse(sql, dialect))

    try:
        if tokens[-1].kind == "unclosed":
            raise NotUnderstood("has a quote or a comment that is never closed")
        reader = Reader(tokens, folds_names=syntax_of(dialect) is STANDARD, is_cut_short=is_cut_short)
        Grammar(reader, statement, is_a_read, dialect).statement()
    except NotUnderstood as error:
        statement.problem = str(error)
    except RecursionError:
        statement.problem = "is nested too deeply to be read"


def _leading_tokens(script: str, dialect: str) -> tuple[list[Token], bool]:
    """The script's tokens, and whether they stop within a last query whose remainder can write nothing."""
    # Lower case may lengthen a text, which only moves the position on.
    last = max((found.end() for found in _SIGNIFICANT.finditer(script.rstrip("; \t\r\n").lower())), default=0)
    tokens: list[Token] = []
    verb, in_query, past_last, starts = "", False, 0, True
    for token in scan(script, syntax_of(dialect)):
        tokens.append(token)
        if starts:
            verb, in_query = token.word, token.word in (*QUERY_STARTS, *ROW_VERBS, "WITH")
        starts = token.text == ";"
        in_query |= verb == "CREATE" and token.word == "AS" and not token.depth
        past_last += in_query and token.start >= last
        if past_last > _MARGIN and not starts:
            return tokens, True
    return tokens, False


def _split(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """A rule's actions in parentheses, and a function's BEGIN ATOMIC body, have semicolons of their own."""
    group: list[Token] = []
    open_blocks = 0
    for token in tokens:
        if token.word == "ATOMIC" and group and (group[0].word, group[-1].word) == ("CREATE", "BEGIN"):
            open_blocks = int(any(each.word in ("FUNCTION", "PROCEDURE") for each in group[:4]))
        elif open_blocks:
            open_blocks += (token.word == "CASE") - (token.word == "END")
        if token.text != ";" or open_blocks or (token.depth > 0 and "RULE" in (t.word for t in group[:4])):
            group.append(token)
        elif group:
            yield group
            group = []
    if group:
        yield group
