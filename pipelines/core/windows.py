"""A model's time windows: where each begins and ends, and what it is called.

Windows are numbered on the calendar, so a window keeps its number when a model's `begin` moves.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from itertools import groupby
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from pipelines.core.errors import UsageError, suggest
from pipelines.core.fingerprints import fingerprint

HOUR, DAY = 3600, 86400
_LABELS = {"hour": "%Y-%m-%d %H:%M", "day": "%Y-%m-%d", "month": "%Y-%m", "year": "%Y"}
_MOST_WINDOWS = 200_000
_MOST_RANGES_NAMED = 8


def now() -> datetime:
    return datetime.now(UTC)


class Window(NamedTuple):
    """The times from `start` up to, but not including, `end`. Both have their offset from UTC."""

    start: datetime
    end: datetime

    def condition(self, column: str, dialect: str = "", kind: str = "") -> str:
        """SQL for a row's being in it. A column with no time zone is compared as local time."""
        if dialect == "bigquery":
            return self._bigquery_condition(column, kind)
        if dialect in ("athena", "trino"):
            return self._trino_condition(column)
        return f"{column} >= '{self.start}' AND {column} < '{self.end}'"

    def _trino_condition(self, column: str) -> str:
        """Trino compares no time with text, and would take a local time to be in the session's zone."""

        def within(kind: str, start: datetime, end: datetime) -> str:
            time = f"CAST({column} AS {kind})"
            return f"{time} >= TIMESTAMP '{start}' AND {time} < TIMESTAMP '{end}'"

        as_instant = within("TIMESTAMP(6) WITH TIME ZONE", *self)
        as_local = within("TIMESTAMP(6)", *(moment.replace(tzinfo=None) for moment in self))
        return f"IF(TYPEOF({column}) LIKE '%with time zone', {as_instant}, {as_local})"

    def _bigquery_condition(self, column: str, kind: str) -> str:
        """BigQuery's literals must suit the column's type. It prunes partitions only if `kind` gives that."""
        start, end = (moment.replace(tzinfo=None) for moment in self)
        if kind.upper() == "DATE":  # a date is in the window that has its midnight
            first, last = ((moment + timedelta(hours=23)).date() for moment in (start, end))
            return f"{column} >= '{first}' AND {column} < '{last}'"
        if kind.upper() == "DATETIME":
            return Window(start, end).condition(column)
        if kind.upper() == "TIMESTAMP":
            return self.condition(column)
        as_instant = self.condition(f"CAST({column} AS TIMESTAMP)")
        if not (self.start.utcoffset() or self.end.utcoffset()):
            return as_instant
        as_local = Window(start, end).condition(f"CAST({column} AS DATETIME)")
        return f"IF(ENDS_WITH(CAST({column} AS STRING), '+00'), {as_instant}, {as_local})"


class Batch(NamedTuple):
    """The windows that one build writes. It has several only when it makes the whole table anew."""

    windows: Sequence[Window]
    is_first: bool = True  # of its run's builds of the model, so the pre-hooks run
    is_last: bool = True  # so the post-hooks run
    replaces: bool = False  # the window's old rows go, even if the model's own strategy would keep them


class Slice(NamedTuple):
    """The signal of an input's rows in some stretch of time."""

    start: float | None  # in Unix time, taking a column with no time zone as UTC; None for rows with no time
    seconds: float
    rows: int
    checksum: int


class Listed(NamedTuple):
    """Slices from a table's metadata. A checksum differs after any write, even of the same rows."""

    slices: Sequence[Slice]
    is_filtered: bool  # they count the rows of the table under a view, which leaves some out
    may_lag: bool = False  # they may yet show a write that has been made


class SliceQuery(NamedTuple):
    """Which slices of a table are wanted."""

    time: str  # SQL for a row's time
    seconds: int  # the length of each slice
    columns: Mapping[str, str]  # those to checksum, with their types; none if only rows are to be counted
    where: str  # SQL that selects the rows


class Span(NamedTuple):
    """A backfill's range. A time with no offset is in each model's own time zone."""

    start: datetime | None = None
    end: datetime | None = None

    @classmethod
    def parse(cls, start: str | None, end: str | None) -> "Span | None":
        if start is None and end is None:
            return None
        first, last = (None if text is None else parse_time(text) for text in (start, end))
        if (
            first
            and last
            and first.replace(tzinfo=first.tzinfo or UTC) >= last.replace(tzinfo=last.tzinfo or UTC)
        ):
            raise UsageError(
                f"The range from {start} to {end} is {'empty' if first == last else 'reversed'}. "
                "--from must be before --to, and the time in --to is not included."
            )
        return cls(first, last)


def parse_time(text: str) -> datetime:
    text = text.strip()
    whole = text + "-01-01"[len(text) - 4 :] if re.fullmatch(r"\d{4}(-\d\d)?", text) else text
    try:
        # The UI writes an hour as 2024-03-01-05:00.
        return datetime.fromisoformat(re.sub(r"^(\d{4}-\d\d-\d\d)-", r"\1T", whole.upper()))
    except ValueError:
        raise UsageError(
            f"'{text}' is not a valid date or time. Write it as 2024-03-01 or 2024-03-01T05:00."
        ) from None


@dataclass(frozen=True)
class Windowing:
    """How a model is divided into windows."""

    column: str  # its own time column, as its project writes it
    size: str  # hour, day, month or year
    begin: datetime
    end: datetime | None = None  # no window begins at or after this
    lookback: int = 1  # how many windows before the present one count as recent
    zone: str = "UTC"
    inputs: Mapping[str, str] = field(default_factory=dict)  # the time column of each input that has one
    is_microbatch: bool = False  # dbt filters its inputs, and the adapter's strategy writes each window
    is_independent: bool = False  # no window needs an earlier one to be in place
    full_refresh: bool | None = None  # the model's own setting, which overrides a run's

    def validate(self, file: str) -> None:
        if self.size not in _LABELS:
            raise UsageError(f"{file}: '{self.size}' is not a window size. Write hour, day, month or year.")
        if self.zone != "UTC" and self.zone not in (zones := available_timezones()):
            raise UsageError(
                f"{file}: '{self.zone}' is not a time zone.{suggest(self.zone, zones)} "
                "Write one such as Europe/Paris."
            )
        if self.size == "hour" and self.zone != "UTC":
            raise UsageError(f"{file}: hourly windows are always in UTC. Remove the time zone.")
        if self.end and self.end <= self.begin:
            raise UsageError(f"{file}: its windows end before they begin. Give them a later end.")
        if len(self.until(now())) > _MOST_WINDOWS:
            raise UsageError(
                f"{file}: it has over {_MOST_WINDOWS:,} windows since {self.begin:%Y-%m-%d}. "
                "Give it a later beginning, or larger windows."
            )

    @property
    def shape(self) -> str:
        """Differs if a number would stand for other rows."""
        return fingerprint(self.column, self.size, self.zone)

    def number_at(self, moment: datetime) -> int:
        """The window that holds a time. One with no offset is local."""
        if moment.tzinfo:
            moment = moment.astimezone(ZoneInfo(self.zone))
        day, month = moment.toordinal(), moment.year * 12 + moment.month - 1
        return {"hour": day * 24 + moment.hour, "day": day, "month": month, "year": moment.year}[self.size]

    def start(self, number: int) -> datetime:
        if self.size in ("hour", "day"):
            days, hour = divmod(number, 24) if self.size == "hour" else (number, 0)
            day = date.fromordinal(days)
        else:
            year, month = divmod(number, 12) if self.size == "month" else (number, 0)
            day, hour = date(year, month + 1, 1), 0
        return datetime.combine(day, time(hour), UTC if self.zone == "UTC" else ZoneInfo(self.zone))

    def window(self, first: int, last: int | None = None) -> Window:
        """One window, or the stretch of several."""
        return Window(self.start(first), self.start((first if last is None else last) + 1))

    def until(self, moment: datetime) -> range:
        """The windows that have begun by then."""
        stop = self.number_at(moment) + 1
        return range(
            self.number_at(self.begin),
            min(stop, self.overlapping(self.begin, self.end).stop) if self.end else stop,
        )

    def recent(self, moment: datetime) -> range:
        """The present window, and those within the lookback."""
        every = self.until(moment)
        return range(max(every.start, self.number_at(moment) - self.lookback), every.stop)

    def overlapping(self, start: datetime, end: datetime) -> range:
        return range(self.number_at(start), self.number_at(end - timedelta(microseconds=1)) + 1)

    def within(self, span: Span, moment: datetime) -> range:
        """Those of the windows so far that have any time in a range."""
        every = self.until(moment)
        start, end = (t and t.replace(year=min(max(t.year, 4), 9996)) for t in span)  # so that none overflows
        asked = self.overlapping(start or self.begin, end or self.start(every.stop))
        return range(max(every.start, asked.start), min(every.stop, asked.stop))

    def whole(self, moment: datetime) -> Batch:
        """What makes the table from scratch."""
        if not (every := self.until(moment)):
            return self.nothing()
        if self.is_microbatch:
            return Batch([self.window(number) for number in every])
        return Batch([self.window(every[0], every[-1])])

    def nothing(self) -> Batch:
        """What makes the table with no rows."""
        start = self.start(self.number_at(self.begin))
        return Batch([Window(start, start)], is_last=False)

    def label(self, number: int) -> str:
        return self.start(number).strftime(_LABELS[self.size])

    def describe(self, numbers: Collection[int]) -> str:
        """As in "3 windows (2024-03-01 to 2024-03-02, 2024-05-09)"."""
        runs = ranges(numbers)
        named = [" to ".join(dict.fromkeys(map(self.label, run))) for run in runs[:_MOST_RANGES_NAMED]]
        more = ", and more" * (len(runs) > len(named))
        return f"{len(numbers):,} window{'s' * (len(numbers) != 1)} ({', '.join(named)}{more})"

    def options(self, first: int, last: int) -> str:
        """The range of a backfill of these windows, as it is typed."""
        form = "%Y-%m-%dT%H:%M" if self.size == "hour" else "%Y-%m-%d"
        return f"--from {self.start(first):{form}} --to {self.start(last + 1):{form}}"


def ranges(numbers: Iterable[int]) -> list[list[int]]:
    """The first and last of each run of consecutive numbers."""
    runs = (list(run) for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return [[run[0][1], run[-1][1]] for run in runs]


def numbers_in(runs: Iterable[Sequence[int]]) -> list[int]:
    return [number for first, last in runs for number in range(first, last + 1)]
