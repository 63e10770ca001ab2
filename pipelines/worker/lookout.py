"""Polls one engine for all its streams, and wakes the triggers of those that may have changed."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from pipelines.core.errors import EngineError
from pipelines.core.hints import Hint
from pipelines.core.naming import Names
from pipelines.core.settings import Capabilities
from pipelines.sensors.pacing import Budget, Turns
from pipelines.sensors.watch import StreamWatch
from pipelines.workspace import Workspace

_POLL_SECONDS = 0.1
_SLOWEST_SWEEP_SECONDS = 0.5
_SWEEP_SHARE = 0.03
_BUSY_SWEEP_SHARE = 0.1  # of a local file, for some seconds after a look has found work
_BUSY_SECONDS = 2
_STATISTICS_DELAY_SECONDS = 12
_BRANCH_SECONDS = 1
_FEW_STREAMS = 3  # these are quicker to look at one by one than to sweep first
_LOOKS_AT_ONCE = 2


class _Stream(NamedTuple):
    watch: StreamWatch
    is_wanted: Callable[[], bool]
    woken: threading.Event


class Lookout(threading.Thread):
    """After any commit it sweeps all the streams in one round trip, and wakes those whose hints differ.

    A hint can miss a change, so the others are woken too, in turn, within a small share of the time.
    """

    def __init__(self, engine: str) -> None:
        super().__init__(name=f"lookout {engine}", daemon=True)
        self.stopped = threading.Event()
        self._engine = engine
        self._streams: dict[str, _Stream] = {}
        self.turns = Turns(_LOOKS_AT_ONCE)
        self._budget = Budget(share=0.02, most=1)  # for the looks that find nothing
        # Once several looks at a stream in a local file were in vain, it is swept first. Each stream has its
        # own budget, or every write of a busy one's runs would have a quiet one take the file from readers.
        self._unswept_budgets: dict[str, Budget] = defaultdict(lambda: Budget(share=0.002, most=0.2))
        self._commits: Hashable = None
        self._hints: dict[str, Hint | None] = {}  # from the last sweep
        self._unseen: dict[str, None] = {}  # those that have had no look since a commit, oldest first
        self._needs_sweep = False
        self._committed_at = self._settled_at = self._sweep_at = self._names_at = self._busy_until = 0.0
        self._names: Names | None = None

    # For triggers

    def add(self, watch: StreamWatch, is_wanted: Callable[[], bool], woken: threading.Event) -> None:
        """Sets `woken` whenever the stream is worth a look, and a last time once it is no longer wanted."""
        self._streams[watch.key] = _Stream(watch, is_wanted, woken)

    def follows(self, key: str) -> bool:
        """If not, the trigger must poll: a view can change with no commit, and some engines show none."""
        stream = self._streams.get(key)
        if not stream:
            return False
        return not _capabilities(stream.watch.workspace, self._engine).shared or bool(self._hints.get(key))

    def note_look(self, key: str, seconds: float, *, found_work: bool) -> None:
        if found_work:
            self._busy_until = time.monotonic() + _BUSY_SECONDS
        for budget in (self._budget, self._unswept_budgets[key]):
            if found_work:
                budget.refill()
            else:
                budget.spend(min(seconds, _SLOWEST_SWEEP_SECONDS))

    # Polling

    def run(self) -> None:
        pause = _POLL_SECONDS
        while not self.stopped.wait(pause):
            for key, stream in list(self._streams.items()):
                if not stream.is_wanted() and self._streams.get(key) is stream:
                    del self._streams[key]
                    stream.woken.set()
            if not (streams := dict(self._streams)):
                continue
            workspace = next(iter(streams.values())).watch.workspace
            pause = min(_POLL_SECONDS, _capabilities(workspace, self._engine).poll_seconds)
            try:
                self._poll(workspace, streams)
            except Exception:  # each trigger meets the error itself, and reports it
                self._hints, self._commits, pause = {}, None, _BRANCH_SECONDS
                self._wake(streams, list(streams))

    def _poll(self, workspace: Workspace, streams: dict[str, _Stream]) -> None:
        names, now = self._current_names(workspace, streams), time.monotonic()
        engines = {name for stream in streams.values() for name in stream.watch.engines}
        own = workspace.engine(self._engine).signals.commits()
        is_shared = _capabilities(workspace, self._engine).shared
        if own is None and is_shared:
            return
        # A local file's stamp is free, and shows a hand edit of a transfer's destination too.
        files = [] if is_shared else sorted(engines - {self._engine})
        commits = own, [workspace.engine(name).signals.stamp() for name in files]
        if own is None or commits != self._commits:
            self._commits, self._committed_at, self._needs_sweep = commits, now, True
            self._unseen.update(dict.fromkeys(streams))
        if len(streams) <= _FEW_STREAMS:
            self._wake_unswept(streams, is_shared=is_shared)
        has_statistics = any(hint and hint.activity for hint in self._hints.values())
        may_lag = has_statistics and now - self._committed_at < _STATISTICS_DELAY_SECONDS
        is_new = is_shared and not streams.keys() <= self._hints.keys()
        if own is not None:
            self._settled_at = now
        is_being_written = (
            own is None and now - self._settled_at < _POLL_SECONDS
        )  # one sweep after it will do
        if (self._needs_sweep or may_lag or is_new) and now >= self._sweep_at and not is_being_written:
            self._sweep(workspace, names, streams)
        if self._unseen and not (self._needs_sweep or self._budget.is_spent):
            self._wake(streams, list(self._unseen)[:_LOOKS_AT_ONCE])

    def _wake_unswept(self, streams: dict[str, _Stream], *, is_shared: bool) -> None:
        for key in list(self._unseen):
            if not (self._budget if is_shared else self._unswept_budgets[key]).is_spent:
                self._wake(streams, [key])
                if not is_shared:  # the hint of an earlier sweep would hide a change that is undone
                    self._hints.pop(key, None)
                    self._needs_sweep &= bool(self._unseen)

    def _sweep(self, workspace: Workspace, names: Names, streams: dict[str, _Stream]) -> None:
        clock = work_clock(workspace, self._engine)
        started, tables = clock(), {key: names.relation(key) for key in streams}
        cursors = {table: workspace.config.streams[key].cursor for key, table in tables.items()}
        found = {}
        with suppress(EngineError):  # a loader has locked a table, so each trigger polls for now
            found = workspace.engine(self._engine).signals.sweep(cursors)
        hints = {key: found.get(table) for key, table in tables.items()}
        changed = [key for key in hints if key not in self._hints or hints[key] != self._hints[key]]
        self._hints, self._needs_sweep = hints, not found and any(self._hints.values())
        self._wake(streams, changed)
        for key, hint in hints.items():
            # A large table's watch paces its own scans, once it has heard of a commit.
            if hint and (hint.sees_every_row or hint.is_large) and not streams[key].watch.awaits_a_commit:
                self._unseen.pop(key, None)
        is_busy = time.monotonic() < self._busy_until and not _capabilities(workspace, self._engine).shared
        share = _BUSY_SWEEP_SHARE if is_busy else _SWEEP_SHARE
        self._sweep_at = time.monotonic() + min((clock() - started) / share, _SLOWEST_SWEEP_SECONDS)

    def _current_names(self, workspace: Workspace, streams: dict[str, _Stream]) -> Names:
        """Wakes every trigger if the git branch has changed."""
        if not self._names or self._names.graph is not workspace.graph or time.monotonic() > self._names_at:
            before, self._names = self._names, workspace.names(create=False)
            self._names_at = time.monotonic() + _BRANCH_SECONDS
            if before and not self._names.has_same_tables(before):
                self._wake(streams, list(streams))
        return self._names

    def _wake(self, streams: dict[str, _Stream], keys: list[str]) -> None:
        for key in keys:
            self._unseen.pop(key, None)
            if key in streams:
                streams[key].woken.set()


def work_clock(workspace: Workspace, engine: str) -> Callable[[], float]:
    """A wait for a local file is no work, but a wait for a server is that server's work."""
    return time.monotonic if _capabilities(workspace, engine).shared else time.thread_time


def _capabilities(workspace: Workspace, engine: str) -> Capabilities:
    return workspace.config.engines[engine].capabilities
