"""Regular expressions. DuckDB has BigQuery's library, RE2; PostgreSQL gets those that mean the same."""

import re

from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.functions.registry import Call, scalar
from pipelines.googlesql.types import BOOL, INT64, STRING, Value, array_of
from pipelines.googlesql.writer import text

_PIECE = re.compile(
    r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|\(\?P?<|\(\?[a-zA-Z-]*[:)]?|\{\d+,?\d*\}|.",
    re.DOTALL,
)
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": r" \t\n\f\r"}


def _group_count(pattern: str) -> int:
    return sum(piece == "(" or (piece[0] == "(" and piece[-1] == "<") for piece in _PIECE.findall(pattern))


def _computed_group(call: Call, pattern: str) -> str:
    """SQL for the number of capturing groups in a pattern that only the engine knows."""
    others = r"(?s)\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|(\()\?P?<|\(\?|[^(]"
    count = f"length(regexp_replace({pattern}, {text(others)}, '\\1', 'g'))"
    checked = call.w.guard("$0 > 1", _too_many_groups(call), "CAST($0 AS INTEGER)")
    return call.w.fill(checked, count)


def _too_many_groups(call: Call) -> str:
    return f"The pattern of {call.name} must not have more than 1 capturing group."


def _for_postgres(pattern: str, *, whole_match: bool) -> str:
    """PostgreSQL prefers the longest match and RE2 the first, which only a test for any match can ignore."""
    pieces, previous = [], ""
    for index, piece in enumerate(_PIECE.findall(pattern)):
        repeats = piece in "*+?" or (piece[0] == "{" and len(piece) > 1)
        ambiguous = piece == "|" or (repeats and (previous in ("*", "+", "?", ")") or previous.endswith("}")))
        unknown = piece.startswith("(?") and piece != "(?:" and (piece, index) != ("(?i)", 0)
        if unknown or "[:" in piece or (whole_match and ambiguous):
            raise UnsupportedError(f"`{previous}{piece}` in the regular expression `{pattern}`")
        pieces.append({".": r"[^\n]", "{": r"\{"}.get(piece) or _escapes(piece, pattern))
        previous = piece
    return "".join(pieces)


def _escapes(piece: str, pattern: str) -> str:
    def swap(escape: re.Match[str]) -> str:
        letter = escape[1]
        if not letter.isalnum() or letter in "tnrf":
            return escape[0]
        if piece[0] == "[" and letter in _CLASSES:
            return _CLASSES[letter]
        if piece[0] != "[" and letter.lower() in _CLASSES:
            return f"[{'^' if letter.isupper() else ''}{_CLASSES[letter.lower()]}]"
        raise UnsupportedError(f"`{escape[0]}` in the regular expression `{pattern}`")

    return re.sub(r"\\(.)", swap, piece, flags=re.DOTALL)


def _pattern(call: Call, *, whole_match: bool = True) -> str:
    pattern = call.value(1, STRING)
    if call.w.duckdb:  # which compiles a constant only once
        return pattern.sql if pattern.text is None else text(pattern.text)
    return text(
        _for_postgres(call.cx.required_text(pattern, "A regular expression"), whole_match=whole_match)
    )


@scalar("REGEXP_CONTAINS", takes=2)
def _contains(call: Call) -> Value:
    template = call.w.pick("regexp_matches($0, $1)", "($0 ~ $1)")
    return Value(call.w.fill(template, call.value(0, STRING).sql, _pattern(call, whole_match=False)), BOOL)


@scalar("REGEXP_REPLACE", takes=3)
def _replace(call: Call) -> Value:
    w, replacement = call.w, call.value(2, STRING)
    known = (
        call.cx.known_text(replacement) if w.duckdb else call.cx.required_text(replacement, "A replacement")
    )
    regex = call.value(1, STRING)
    pattern = call.cx.known_text(regex) if w.duckdb else call.cx.required_text(regex, "A regular expression")
    for escape in re.findall(r"\\(.?)", known or "", re.DOTALL):
        if escape != "\\" and not (
            escape.isdigit() and (pattern is None or int(escape) <= _group_count(pattern))
        ):
            raise InvalidError(f"Invalid REGEXP_REPLACE replacement: `{known}`.")
    sql = replacement.sql
    if not w.duckdb:
        sql = text(re.sub(r"\\(.)", lambda found: r"\&" if found[1] == "0" else found[0], known or ""))
        if re.search(r"[*?]|\{0", pattern or ""):  # after a match, PostgreSQL also takes an empty one
            empty = w.matches("''", _for_postgres(pattern or "", whole_match=True))
            sql = w.refuse(empty, "REGEXP_REPLACE with a pattern that matches nothing", sql) if known else sql
    return Value(f"regexp_replace({call.value(0, STRING).sql}, {_pattern(call)}, {sql}, 'g')", STRING)


@scalar("REGEXP_EXTRACT REGEXP_SUBSTR REGEXP_EXTRACT_ALL")
def _extract(call: Call) -> Value:
    every = call.name == "REGEXP_EXTRACT_ALL"
    call.takes(2, 2 if every else 4)
    w, source, pattern = call.w, call.value(0, STRING).sql, _pattern(call)
    known = call.cx.known_text(call.value(1, STRING))
    if known is not None and _group_count(known) > 1:
        raise InvalidError(_too_many_groups(call))

    def group(regex: str) -> str | int:
        return _computed_group(call, regex) if known is None else _group_count(known)

    def first(subject: str, regex: str) -> str:
        if not w.duckdb:
            return f"(regexp_match({subject}, {regex}))[1]"
        return f"regexp_extract_all({subject}, {regex}, {group(regex)})[1]"

    if len(call.nodes) == 2 and not every:
        return Value(w.let([source, pattern], first) if known is None else first(source, pattern), STRING)

    def matches(subject: str, regex: str) -> str:
        """A group that took no part in its match is '' among all matches, and NULL by itself."""
        if not w.duckdb:
            rows = f"regexp_matches({subject}, {regex}, 'g') WITH ORDINALITY AS matches(found, place)"
            found = (
                f"CASE WHEN {subject} IS NOT NULL THEN ARRAY(SELECT found[1] FROM {rows} ORDER BY place) END"
            )
            return w.refuse(f"'' ~ {regex}", f"{call.name} with a pattern that matches nothing", found)
        # BigQuery stops at the end of the text, where DuckDB takes one more empty match.
        whole = f"regexp_extract_all({subject}, {regex})"
        extra = f"{whole}[-1] = '' AND len({whole}) > 1"
        groups = f"regexp_extract_all({subject}, {regex}, {group(regex)})"
        found = f"list_transform({groups}, lambda m: coalesce(m, ''))" if every else groups
        return f"{found}[:CASE WHEN {extra} THEN -2 ELSE -1 END]"

    if every:
        return Value(w.let([source, pattern], matches), array_of(STRING))

    def nth(subject: str, regex: str, start: str, occurrence: str) -> str:
        found = f"({matches(f'substr({subject}, CAST({start} AS INTEGER))', regex)})[{occurrence}]"
        found = f"CASE WHEN {start} <= greatest(length({subject}), 1) THEN {found} END"
        return w.guard(f"{start} < 1 OR {occurrence} < 1", "Position and occurrence must be positive", found)

    occurrence = call.optional(3, INT64)
    return Value(
        w.let([source, pattern, call.value(2, INT64).sql, occurrence.sql if occurrence else "1"], nth), STRING
    )
