"""The tables, files and functions that SQL names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pipelines.sql.tokens import Token

_CLAUSES = frozenset(("SELECT", "FROM", "WHERE", "HAVING", "QUALIFY", "LIMIT", "WINDOW", "VALUES", "SET"))
_TAKE_FROM = ("EXTRACT", "SUBSTRING", "TRIM", "OVERLAY")  # as part of their arguments
_BEFORE_A_TABLE = ("USING", "PIVOT", "UNPIVOT", "DESCRIBE", "SUMMARIZE")
_BEFORE_A_WRITTEN_TABLE = ("INTO", "INSERT", "UPDATE", "DELETE", "MERGE", "TRUNCATE", "COPY", "TABLE")
_BEFORE_A_QUERY = ("(", "ALL", "UNION", "EXCEPT", "INTERSECT")
_SKIPPED = ("LATERAL", "ONLY", "IF", "NOT", "EXISTS", "OR", "REPLACE", "IGNORE")
_FILE_READER = re.compile(r"read_\w+|parquet_scan", re.IGNORECASE)
_QUOTED_FILE = re.compile(
    r"\"[^\"']+\.(csv|tsv|parquet|json|jsonl|ndjson|xlsx)(\.gz|\.zst)?\"", re.IGNORECASE
)


class Mentions(NamedTuple):
    """What some SQL names. Its own common table expressions are left out."""

    read: list[Token]
    written: list[Token]
    called: list[Token]
    files: list[str]  # each as it is written after FROM


def clause_starts(tokens: Sequence[Token]) -> list[int | None]:
    """For each token, the position of the keyword that begins its clause. A JOIN begins one too."""
    starts: list[int | None] = []
    frames: list[tuple[int | None, str]] = [(None, "")]  # for each open parenthesis, with the word before it
    words = ["", "", *(token.word for token in tokens), ""]
    for place, token in enumerate(tokens):
        earlier, before, word, after = words[place : place + 4]
        if word == ")" and frames[1:]:
            frames.pop()
        elif word == ";":
            frames = [(None, "")]
        elif word == "FROM" and (
            frames[-1][1] in _TAKE_FROM or (before == "DISTINCT" and earlier != "SELECT")
        ):
            pass
        elif word in _CLAUSES or word == "JOIN" or (word in ("GROUP", "ORDER") and after == "BY"):
            frames[-1] = place, frames[-1][1]
        starts.append(frames[-1][0])
        if token.text == "(":
            frames.append((frames[-1][0], before))
    return starts


def closing(tokens: Sequence[Token], place: int) -> int:
    """The position of the parenthesis that closes the one at `place`, or else the last position."""
    later = range(place + 1, len(tokens))
    return next((at for at in later if tokens[at].depth <= tokens[place].depth), len(tokens) - 1)


def mentions(sql: str, tokens: Sequence[Token]) -> Mentions:
    found, own = Mentions([], [], [], []), _common_tables(tokens)
    due: list[Token] | None = None  # where the next name belongs, if it must be a table
    for place, (token, start) in enumerate(zip(tokens, clause_starts(tokens), strict=True)):
        word, opens = token.word, place + 1 < len(tokens) and tokens[place + 1].text == "("
        clause = None if start is None else tokens[start]
        in_from = clause is not None and clause.word in ("FROM", "JOIN") and clause.depth == token.depth
        if in_from and (start == place or word == ","):
            due = found.written if due is found.written else found.read  # as in DELETE FROM
        elif word == "TABLE" and place and tokens[place - 1].word in _BEFORE_A_QUERY:
            due = found.read
        elif word in _BEFORE_A_WRITTEN_TABLE and not opens:
            due = found.written
        elif word in _BEFORE_A_TABLE and not opens:
            due = found.read
        elif word not in _SKIPPED and (word != "(" or due is not found.read):
            if token.is_name and opens and due is not found.written:
                found.called.append(token)
                if due is not None and _FILE_READER.fullmatch(word):
                    found.files.append(sql[token.start : tokens[closing(tokens, place + 1)].end])
            elif due is found.read and token.kind == "string":
                found.files.append(token.text)
            elif due is found.read and _QUOTED_FILE.fullmatch(token.text):
                found.files.append(f"'{token.text[1:-1]}'")
            elif due is not None and token.is_name and start != place and word != "WITH":
                due += [token] * (place < own.get(".".join(token.parts).lower(), len(tokens)))
            due = None
    return found


def _common_tables(tokens: Sequence[Token]) -> dict[str, int]:
    """Each name, with the position from which it hides a table, as in `with orders as (from orders)`."""
    names, words = dict[str, int](), [token.word for token in tokens]
    is_recursive = "RECURSIVE" in words
    for place, token in enumerate(tokens[1:-2], 1):
        if token.is_name and words[place - 1] in ("WITH", "RECURSIVE", ","):
            end = closing(tokens, place + 1) if words[place + 1] == "(" else place
            if words[end + 1 : end + 3] in (["AS", "("], ["AS", "MATERIALIZED"], ["AS", "NOT"]):
                body = next((at for at in range(end + 2, len(words)) if words[at] == "("), end)
                names.setdefault(token.parts[-1].lower(), 0 if is_recursive else closing(tokens, body))
    return names
