"""Keeps watching to a small share of the time, and to few connections."""

import math
import threading
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

from pipelines.core.hints import Hint

_LONGEST_TURN_SECONDS = 2
_SHARE = 0.04
_SHARE_WHILE_SILENT = 0.01  # while the engine's statistics, or the tables' layout, show no write to them


class ExactLooks:
    """When a stream's large tables are next scanned: a while after the first write to their engines."""

    def __init__(self) -> None:
        self._cost = self._scan_cost = 0.0
        self._owed_since: float | None = -math.inf
        self._commits: Hashable = None  # the engines' state just before the last scan
        self._activity: Mapping[str, str] = {}
        self._is_silent = False
        self._run_began: float | None = None
        self._clean: tuple[Hashable, float] = None, 0.0  # the tables' layout, and when it was scanned

    def note(self, commits: Hashable, hints: Mapping[str, Hint] | None = None) -> None:
        """`commits` is None if it is unknown. `hints` are those of a look that was just made."""
        if self._owed_since is None and (commits is None or commits != self._commits):
            self._owed_since = time.monotonic()
        if hints is not None and _activity(hints) != self._activity:
            self._end_silence()

    def _end_silence(self) -> None:
        """The wait starts again, so that the change which ended the silence gets a quick run first."""
        if self._is_silent:
            self._is_silent, self._owed_since = False, time.monotonic()

    def note_run(self, *, is_exact: bool) -> None:
        """A run was requested, which the statistics may not show yet."""
        self._end_silence()
        self.note(None)
        if is_exact:
            self._owed_since = self._run_began = time.monotonic()

    def note_no_run(self) -> None:
        """The run that followed the last scan has ended, and its time counts too."""
        if self._run_began is not None:
            # The limit is for a sensor that was off meanwhile, and for a run that had real work to do.
            seconds = min(time.monotonic() - self._run_began, 1 + 5 * self._scan_cost)
            self._cost, self._run_began = self._scan_cost + seconds, None
            self._owed_since = time.monotonic()

    @property
    def is_owed(self) -> bool:
        return self._owed_since is not None

    @property
    def seconds_left(self) -> float:
        if self._owed_since is None or self._run_began is not None:
            return math.inf
        share = _SHARE_WHILE_SILENT if self._is_silent else _SHARE
        return self._owed_since + self._cost / share - time.monotonic()

    def note_nothing_found(self, layout: Hashable) -> None:
        """`layout` is that of the tables just before the scan."""
        self._clean = layout, time.monotonic()

    def put_off(self, layout: Hashable) -> bool:
        """Starts the wait again if the tables are stored as at the last scan, though not for ever."""
        clean, scanned_at = self._clean
        if (
            layout is None
            or layout != clean
            or time.monotonic() > scanned_at + self._cost / _SHARE_WHILE_SILENT
        ):
            return False
        self._owed_since = time.monotonic()
        return True

    @contextmanager
    def scanning(self, commits: Hashable, hints: Mapping[str, Hint]) -> Iterator[None]:
        started, cpu = time.monotonic(), time.process_time()
        self._clean = None, 0.0
        try:
            yield
            self._commits, self._activity, self._owed_since = commits, _activity(hints), None
            self._is_silent = all(self._activity.values())
        except BaseException:
            self._owed_since = time.monotonic()
            raise
        finally:  # an embedded engine scans on several cores
            self._cost = self._scan_cost = max(time.monotonic() - started, time.process_time() - cpu)


def _activity(hints: Mapping[str, Hint]) -> dict[str, str]:
    return {key: hint.activity for key, hint in hints.items()}


class Budget:
    """Seconds that may be spent. It refills at a share of the time that passes, up to a limit."""

    def __init__(self, share: float, most: float) -> None:
        self._share = share
        self._most = most
        self._full_at = -math.inf

    def spend(self, seconds: float) -> None:
        self._full_at = max(self._full_at, time.monotonic()) + seconds / self._share

    def refill(self) -> None:
        self._full_at = -math.inf

    @property
    def is_spent(self) -> bool:
        return (self._full_at - time.monotonic()) * self._share >= self._most


class Turns:
    """Lets a few looks go on at once. One that is stuck keeps no other waiting for long."""

    def __init__(self, at_once: int) -> None:
        self._free = threading.Semaphore(at_once)

    @contextmanager
    def take(self) -> Iterator[None]:
        has_turn = self._free.acquire(timeout=_LONGEST_TURN_SECONDS)
        try:
            yield
        finally:
            if has_turn:
                self._free.release()
