"""Lets a billed warehouse suspend itself: once looks have found nothing new for a while, they get rare."""

import json
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dagster import DagsterInstance

from pipelines.core.graph import split_key
from pipelines.dagster_internals.sensors import store_value, stored_value
from pipelines.workspace import Workspace

RESTING = "Nothing was due at the last look, and another would wake the warehouse."
UNREADABLE = "unreadable"  # what a look found if its query failed, which wakes a warehouse too
_REST_AFTER_SECONDS = 600
_PREFIX = "pipelines/rest/"


class _Look(NamedTuple):
    found: str | None
    found_since: float
    at: float
    is_settled: bool


class Rest:
    """Rare looks are due at multiples of `seconds` by the clock, so that they wake the warehouse together."""

    def __init__(self, workspace: Workspace, seconds: float, after: float = _REST_AFTER_SECONDS) -> None:
        """With no `seconds`, it never rests."""
        self.workspace = workspace
        self._seconds = seconds
        self._after = after
        self._last: _Look | None = None

    @classmethod
    def for_table(cls, workspace: Workspace, key: str) -> "Rest":
        """A stream's own `min_interval` is always kept to."""
        config = workspace.config
        has_pace = key in config.streams and config.streams[key].min_interval is not None
        return cls(workspace, 0 if has_pace else config.engines[split_key(key)[0]].capabilities.quiet_seconds)

    def note(self, found: str | None, *, is_settled: bool = True) -> None:
        """After each look. `found` differs if anything was new. Unless it `is_settled`, work is due."""
        now, last = time.time(), self._last
        self._last = _Look(found, last.found_since if last and last.found == found else now, now, is_settled)

    @property
    def is_resting(self) -> bool:
        last = self._last
        if not (self._seconds and last and last.is_settled and last.at - last.found_since >= self._after):
            return False
        return time.time() // self._seconds == last.at // self._seconds

    @contextmanager
    def stored_in(self, instance: DagsterInstance, name: str) -> Iterator[None]:
        """Surrounds a tick. A daemon with no code server to use starts the code anew each minute."""
        if not (self._seconds and self.workspace.config.production):
            yield
            return
        code = self.workspace.graph.hash
        if not self._last and (text := stored_value(instance, _PREFIX + name)):
            stored_code, look = json.loads(text)
            self._last = _Look(*look) if stored_code == code else None
        before = self._last
        try:
            yield
        finally:
            if self._last is not before:
                store_value(instance, _PREFIX + name, json.dumps([code, self._last]))


class RestingAssets(Rest):
    """Rests those of a sensor's assets that are on a billed warehouse, and keeps the others at their pace."""

    def __init__(
        self, workspace: Workspace, keys: Collection[str], after: float = _REST_AFTER_SECONDS
    ) -> None:
        nodes, engines = workspace.graph.nodes, workspace.config.engines
        quiet = {key: engines[nodes[key].engine].capabilities.quiet_seconds for key in keys if key in nodes}
        super().__init__(workspace, min(filter(None, quiet.values()), default=0), after)
        self._keys = set(keys)
        self._billed = {key for key in quiet if quiet[key]}

    @property
    def due(self) -> set[str]:
        """The assets to look at now."""
        return self._keys - self._billed if self.is_resting else self._keys

    def note_assets(self, looked_at: Collection[str], requested: Collection[str]) -> None:
        if not self._billed.isdisjoint(looked_at):
            self.note(None if self._billed.isdisjoint(requested) else uuid.uuid4().hex)
