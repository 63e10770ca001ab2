"""How the result of some SQL depends on the clock."""

from collections.abc import Sequence
from typing import NamedTuple

from pipelines.sql.mentions import clause_starts, closing
from pipelines.sql.tokens import Token

# fmt: off
_TIME_KEYWORDS = frozenset((
    "CURRENT_DATETIME", "CURRENT_TIME", "CURRENT_TIMESTAMP", "LOCALTIME", "LOCALTIMESTAMP", "SYSDATE",
))
_TIME_FUNCTIONS = frozenset((
    "CLOCK_TIMESTAMP", "CURRENT_LOCALTIME", "CURRENT_LOCALTIMESTAMP", "GETDATE", "GET_CURRENT_TIME",
    "GET_CURRENT_TIMESTAMP", "NOW", "PG_CATALOG.NOW", "STATEMENT_TIMESTAMP", "TRANSACTION_TIMESTAMP",
))
_WHOLE_DAYS = frozenset(("DAY", "WEEK", "ISOWEEK", "MONTH", "QUARTER", "YEAR"))
_BEFORE_AN_OPERAND = frozenset((
    "AND", "BETWEEN", "CASE", "DISTINCT", "ELSE", "FROM", "NOT", "OR", "SELECT", "THEN", "WHEN",
))
# fmt: on
_SERIES = ("GENERATE_SERIES", "GENERATE_TIMESTAMP_ARRAY", "RANGE")  # the time decides how many rows they make
_TAKE_A_UNIT = ("DATE_PART", "DATE_TRUNC", "EXTRACT")
_DAY_LITERALS = ("'TODAY'", "'YESTERDAY'", "'TOMORROW'")


class ClockReads(NamedTuple):
    """A time that only stamps rows counts as neither."""

    dates: set[str]  # the zone of each date that it reads, with "" for the default
    time: bool


def clock_reads(tokens: Sequence[Token]) -> ClockReads:
    words = [*(token.word for token in tokens), *[""] * 6]
    dates, times = set(), []
    for place, word in enumerate(words[: len(tokens)]):
        opens = words[place + 1] == "("
        typed = words[place - 1] if words[place + 1] != ":" else words[place + 3]
        is_typed = typed.startswith(("DATE", "TIME"))
        if word == "CURRENT_DATE" or (word == "TODAY" and opens) or (word in _DAY_LITERALS and is_typed):
            zone = tokens[place + 2] if opens and words[place + 3] == ")" else None
            dates.add(zone.text[1:-1] if zone and zone.kind == "string" else "")
        elif word in _TIME_KEYWORDS or (word in _TIME_FUNCTIONS and opens) or (word == "'NOW'" and is_typed):
            end = closing(tokens, place + 1) if opens else place
            if _is_cut_to_a_day(words, place, end):
                dates.add("")
            else:
                times.append(place)
        elif word == "AGE" and opens:  # with one argument, it counts to today
            inside = tokens[place + 2 : closing(tokens, place + 1)]
            if not any(token.text == "," and token.depth == inside[0].depth for token in inside):
                dates.add("")
    starts = clause_starts(tokens) if times else []
    return ClockReads(dates, not all(_is_a_stamp(tokens, starts, place) for place in times))


def _is_cut_to_a_day(words: Sequence[str], start: int, end: int) -> bool:
    before, after = ["", "", "", "", *words[max(start - 4, 0) : start]][-4:], words[end + 1 : end + 4]
    return (
        after in ([":", ":", "DATE"], ["AS", "DATE", ")"])
        or (before[2] in ("DATE", *_WHOLE_DAYS) and before[3] == "(" and after[0] == ")")
        or (before[0] in _TAKE_A_UNIT and before[2].strip("'") in _WHOLE_DAYS and after[0] == ")")
        or (before[2].endswith("_TRUNC") and after[1] in _WHOLE_DAYS and after[2] == ")")
    )


def _is_a_stamp(tokens: Sequence[Token], starts: Sequence[int | None], place: int) -> bool:
    """Whether the time is selected with no column beside it, and is from then on only passed along."""
    start = starts[place]
    if start is not None and tokens[start].word in ("VALUES", "SET"):
        return True
    if not (item := _select_item(tokens, starts, place)):
        return False
    last = tokens[item[-1]]
    has_alias = last.is_name and item[-1] > place and _follows_a_value(tokens, item[-1])
    if any(_is_a_column(tokens, at) or tokens[at].word in _SERIES for at in item[: len(item) - has_alias]):
        return False
    alias = last.parts[-1].lower() if has_alias else None
    uses = (at for at in range(item[-1] + 1, len(tokens)) if tokens[at].is_name)
    return all(_passes_along(tokens, starts, at) for at in uses if tokens[at].parts[-1].lower() == alias)


def _follows_a_value(tokens: Sequence[Token], place: int) -> bool:
    before = tokens[place - 1]
    is_operand = before.kind != "other" or before.text == ")" or before.text.isdigit()
    return is_operand and before.word not in _BEFORE_AN_OPERAND


def _is_a_column(tokens: Sequence[Token], place: int) -> bool:
    """A name that follows a value or `::` is a keyword or a type. So is one that comes before a value."""
    token, after = tokens[place], tokens[min(place + 1, len(tokens) - 1)]
    if not token.is_name or token.word in _TIME_KEYWORDS:
        return False
    opens = after.word in ("(", "NOW") or after.kind == "string" or after.text.isdigit()
    is_unit = after.word == "FROM" and after.depth == token.depth and tokens[place - 2].word == "EXTRACT"
    return not (opens or is_unit or tokens[place - 1].text == ":" or _follows_a_value(tokens, place))


def _passes_along(tokens: Sequence[Token], starts: Sequence[int | None], place: int) -> bool:
    """`max()` counts too, as that is how an incremental model finds its last stamp."""
    start = starts[place]
    if tokens[place - 2].word == "MAX" or tokens[place - 1].word == "AS":
        return True
    if start is not None and tokens[start].word in ("GROUP", "ORDER"):
        return True
    item = _select_item(tokens, starts, place)
    return bool(item) and item[0] == place and all(tokens[at].is_name for at in item)


def _select_item(tokens: Sequence[Token], starts: Sequence[int | None], place: int) -> range:
    """The positions of the select item that a token is in. Empty if it is in none, or in a subquery's."""
    start = starts[place]
    if start is None or tokens[start].word != "SELECT":
        return range(0)
    if start > 1 and tokens[start - 1].text == "(":
        opener = tokens[start - 2].word
        if opener not in ("AS", "FROM", "JOIN", "MATERIALIZED", "ALL", "UNION", "(", "USING"):
            return range(0)
    depth = tokens[start].depth

    def is_inside(at: int) -> bool:
        if not start < at < len(tokens) or tokens[at].depth < depth:
            return False
        ends = tokens[at].word in (",", "UNION", "EXCEPT", "INTERSECT") or starts[at] != start
        return tokens[at].depth > depth or not ends

    first = last = place
    while is_inside(first - 1):
        first -= 1
    while is_inside(last + 1):
        last += 1
    return range(first, last + 1)
