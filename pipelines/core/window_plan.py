"""Decides which of a model's windows are built, once the planner has decided that the model runs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Self

from pipelines.core.fingerprints import fingerprint
from pipelines.core.windows import Windowing, numbers_in, ranges

Seen = Mapping[str, Sequence[int]]  # for each input with rows in a window: their count and checksum


class Flag(StrEnum):
    """Why a window is out of date, and is left as it is."""

    SHRUNK = "shrunk"
    FAILED = "failed"
    OLDER_CODE = "older code"
    OLDER_INPUT = "older input"


FLAG_TEXTS = {
    Flag.SHRUNK: "kept, because an input now has fewer rows there than it had at the last build",
    Flag.FAILED: "the last attempt failed",
    Flag.OLDER_CODE: "built by older code",
    Flag.OLDER_INPUT: "built before a change to an input that has no time column",
}


class WindowRecord(NamedTuple):
    """The last build of one window."""

    series: str  # as in `WindowState`
    code: str = ""  # empty if it has never been built
    seen: Seen = {}
    others: str = ""  # a hash of the inputs that have no time column
    backfill: str = ""  # the id of the backfill that built it
    unsure: bool = False  # its rows may not be what `seen` gives
    expired: bool = False  # it was adopted with rows that its inputs no longer had
    rows: int = 0  # how many rows it was adopted with
    failed: str = ""  # a hash of what the last attempt ran on, if that failed
    failed_at: float = 0
    stamps: Mapping[str, int] = {}  # for an input whose `seen` took a scan: a hash of its metadata then

    def encode(self) -> str:
        return json.dumps(
            {name: value for name, value in self._asdict().items() if value}, separators=(",", ":")
        )

    def has_shrunk(self, seen: Seen) -> bool:
        if self.expired:
            return self.unsure or seen != self.seen
        return any(seen.get(key, (0,))[0] < rows for key, (rows, _) in self.seen.items())


@dataclass(frozen=True)
class WindowState:
    """What a model's record says of its windows as a whole."""

    series: str = ""  # new with each new table; the records of other series no longer count
    shape: str = ""
    through: int = 0  # the newest window when it last ran
    due: bool = False  # some windows have still to be built
    # For each input, the columns in its checksums, with its time column under "".
    columns: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    implicit: str = ""  # new whenever an implicit input has changed
    backfill: Sequence[Any] = ()  # the id, first window and end of a backfill that has not finished
    flags: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)  # the ranges with each Flag
    undated: Mapping[str, int] = field(default_factory=dict)  # for each input, its rows with no time
    unsure: bool = False  # another command has written the recent windows

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**stored)

    @property
    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    @property
    def flagged(self) -> dict[int, Flag]:
        return {number: Flag(flag) for flag, runs in self.flags.items() for number in numbers_in(runs)}

    def notes(self, key: str, windowing: Windowing) -> Iterator[str]:
        """What a person should know of the model's windows."""

        def command(runs: Sequence[Sequence[int]]) -> str:
            return f"`pipelines build --select {key} {windowing.options(*runs[0])}`"

        for flag, runs in self.flags.items():
            which = "the first of them" if runs[1:] else "them" if runs[0][0] < runs[0][1] else "it"
            named = windowing.describe(numbers_in(runs))
            yield f"{named}: {FLAG_TEXTS[Flag(flag)]}; {command(runs)} rebuilds {which}"
        if self.backfill:
            _, first, end = self.backfill
            yield f"a backfill did not finish; {command([[first, end - 1]])} goes on with it"
        for name, rows in self.undated.items():
            yield f"{rows:,} of the rows in {name} have no time, so they are in no window"


def flag_ranges(flagged: Mapping[int, Flag]) -> dict[str, list[list[int]]]:
    found = {flag.value: ranges(number for number in flagged if flagged[number] is flag) for flag in Flag}
    return {flag: runs for flag, runs in found.items() if runs}


@dataclass
class Survey:
    """A model's windows as they stand, and what its inputs now hold for each."""

    numbers: range  # those that were looked at
    recent: range  # the present window, and those within the model's lookback
    code: str
    others: str
    records: dict[int, WindowRecord]
    seen: dict[int, Seen]  # lacks the windows for which no input has rows
    forced: set[int] = field(default_factory=set)  # built even if nothing about them has changed

    def inputs_hash(self, number: int) -> str:
        return fingerprint(self.code, self.others, self.seen.get(number, {}))

    def is_built(self, number: int) -> bool:
        return number in self.records and bool(self.records[number].code)

    def is_protected(self, number: int) -> bool:
        """Whether only a person may rebuild it from fewer rows."""
        return number not in self.recent and self.is_built(number)

    def _is_older(self, record: WindowRecord) -> bool:
        """Whether it was built by other code, or before a change to an input with no time column."""
        return (record.code, record.others) != (self.code, self.others)

    def is_due(self, number: int) -> bool:
        """Whether it is built without anyone asking."""
        if not self.is_built(number):
            return True
        record, seen = self.records[number], self.seen.get(number, {})
        is_older = self._is_older(record)
        # What it failed on has been undone. Only a build ends the failure.
        is_mended = not is_older and record.failed not in ("", self.inputs_hash(number))
        is_touched = record.unsure or seen != record.seen or is_mended or number in self.forced
        if number in self.recent:
            return is_touched or is_older
        return is_touched and not (record.expired or record.has_shrunk(seen))

    def due(self) -> list[int]:
        return [number for number in self.numbers if self.is_due(number)]

    def left_of(self, asked: range, backfill: str) -> list[int]:
        """The windows that a backfill has still to build."""

        def is_done(number: int) -> bool:
            record = self.records.get(number)
            if not record or record.backfill != backfill or record.unsure or record.failed:
                return False
            return not self._is_older(record) and record.seen == self.seen.get(number, {})

        return [number for number in asked if not is_done(number)]

    def flagged(self) -> dict[int, Flag]:
        found = {}
        for number, record in self.records.items():
            if number not in self.numbers:
                continue
            if self.is_protected(number) and record.has_shrunk(self.seen.get(number, {})):
                found[number] = Flag.SHRUNK
            elif record.failed and (self.is_due(number) or record.failed == self.inputs_hash(number)):
                found[number] = Flag.FAILED
            elif self._is_older(record) and not self.is_due(number):
                found[number] = Flag.OLDER_CODE if record.code != self.code else Flag.OLDER_INPUT
        return found
