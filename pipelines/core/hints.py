"""What can be learnt about a large table without scanning it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

LARGE_ROWS = 250_000  # a smaller table is scanned in about the time that avoiding the scan would take


def is_large(rows: int) -> bool:
    return rows >= LARGE_ROWS


class Hint(NamedTuple):
    """The result of a quick look at a table. Every process gets the same for the same state."""

    token: str  # differs once rows have arrived; a late row, an update or a delete may leave it as it is
    rows: int  # an estimate
    activity: str = ""  # differs some seconds after any write, if the engine keeps such statistics
    sees_every_row: bool = False  # the table is so small that its token comes from a scan

    @property
    def is_large(self) -> bool:
        return is_large(self.rows)


class Ranges(NamedTuple):
    """The rows of a table whose value in one column is in some ranges."""

    column: str
    # Each is from one value up to, but not including, another, as Arrow's text. None is no limit.
    bounds: Sequence[tuple[str | None, str | None]]
    with_nulls: bool = False


class Sums(NamedTuple):
    """The count and checksums of some of a table's rows. Those of all its rows make its signal."""

    totals: Sequence[int]
    describe: Callable[[Sequence[int]], str]  # the rest of the signal, for these or any other totals

    @property
    def signal(self) -> str:
        return self._signal_of(self.totals)

    def _signal_of(self, totals: Sequence[int]) -> str:
        return f"{self.describe(totals)}={','.join(map(str, totals))}"

    def fits(self, signal: str) -> bool:
        """Whether `signal` is that of a table with the same columns."""
        return len(totals := totals_in(signal)) == len(self.totals) and self._signal_of(totals) == signal

    def replaced_in(self, signal: str, new: "Sums") -> str:
        """The signal of a table that had `signal`, once these rows have given way to the `new` ones."""
        figures = zip(totals_in(signal), self.totals, new.totals, strict=True)
        return self._signal_of([whole - gone + added for whole, gone, added in figures])


def totals_in(signal: str) -> list[int]:
    """The row count and the checksums in a signal that came from `Sums`."""
    return [int(total) for total in signal.partition("=")[2].split(",") if total]
