"""Watches one stream, for its sensor and for the worker alike."""

import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

from pipelines.core.config import Config
from pipelines.core.errors import EngineError, UnreachableError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Check, Step, asset_of
from pipelines.core.naming import Names
from pipelines.core.planner import Planner
from pipelines.core.requests import Request, steps_request, stream_request
from pipelines.state.observer import Observer
from pipelines.state.upgrade import store_upgraded_records
from pipelines.workspace import Workspace

_DEFAULT_INTERVAL_SECONDS = 1
_BILLED_INTERVAL_SECONDS = 60
# While a stream is quiet, its descendants are still observed this often, in case one was dropped or altered.
_FULL_LOOK_SECONDS = 30


def sensor_names(config: Config) -> dict[str, str]:
    """By stream."""
    plain = {key: re.sub(r"[^A-Za-z0-9_]", "_", key) for key in config.streams}
    uses = Counter(plain.values())
    return {key: name if uses[name] == 1 else f"{name}_{fingerprint(key)[:6]}" for key, name in plain.items()}


@dataclass(frozen=True)
class Decision:
    """The run to start, if any, and a sentence that says why."""

    request: Request | None
    reason: str


class StreamWatch:
    """Asks the planner what a stream's new data calls for, and skips the asking while nothing changes."""

    def __init__(self, workspace: Workspace, key: str) -> None:
        self.workspace = workspace
        self.key = key
        graph, config = workspace.graph, workspace.config
        self._request = stream_request(graph, key)
        steps = graph.with_needs(graph.steps(self._request.ids))
        # Every asset that it may ask to have built or checked.
        self.assets = {key, *(asset_of(s) for s in steps if isinstance(s, Check) or not s.external)}
        self._engines = sorted({graph.nodes[asset].engine for asset in self.assets})
        billed = any(config.engines[engine].capabilities.billed for engine in self._engines)
        interval = config.streams[key].min_interval
        default = _BILLED_INTERVAL_SECONDS if billed else _DEFAULT_INTERVAL_SECONDS
        self.min_interval = default if interval is None else interval
        self._source = config.engines[graph.nodes[key].engine].capabilities
        self._quiet: Decision | None = None  # the last decision, if it was that there is nothing to do
        self._seen: tuple[Names, list[Hashable], str | None] | None = None
        self._look_again_at = 0.0

    def pause_after_look(self, seconds: float) -> float:
        """How long to wait after a look that took this long and found nothing."""
        if not self._source.shared:
            return self._source.poll_seconds
        # Watching must not become a server's main load, and need not be much quicker than the pace.
        paced = self.min_interval if self._source.billed else self.min_interval / 10
        return max(self._source.poll_seconds, paced, 4 * seconds)

    def decide(self, busy: Callable[[Names, Collection[Step]], Collection[Step]]) -> Decision:
        """What to build now. `busy` says which of some steps other runs are about to take."""
        workspace, names = self.workspace, self.workspace.names(create=False)
        stamps = [workspace.engine(engine).signals.stamp() for engine in self._engines]
        if self._quiet and self._is_unchanged(names, stamps):
            return self._quiet
        self._quiet = None
        planner = Planner(names, self._request)
        observed = Observer(workspace, names).observe(planner.scope, quick=True)
        if self.key in observed.unreadable:
            raise UnreachableError(f"{self.key} cannot be reached: {observed.unreadable[self.key]}")
        store_upgraded_records(workspace, names, observed)
        now = time.time()
        plan = planner.plan(observed, now=now)
        if plan.steps and (taken := busy(names, plan.steps)):
            plan = planner.plan(observed, now=now, busy=taken)
            if not plan.steps:
                return Decision(None, "A run is building these tables. New data will follow in one run.")
        if self.key in observed.missing:
            reason = f"{self.key} does not exist yet."
        elif plan.steps:
            step, why = next(iter(plan.steps.items()))
            return Decision(steps_request(plan.steps), f"{step.id}: {why}.")
        elif plan.waiting:
            blocker = next(iter(plan.waiting.values())).id
            reason = observed.unreadable.get(blocker) or f"{blocker} failed, and will be tried again."
        else:
            reason = f"{self.key} has no new data, and all that it feeds is up to date."
        self._quiet, self._seen = Decision(None, reason), (names, stamps, observed.signals.get(self.key))
        wait = max(_FULL_LOOK_SECONDS, self.min_interval)
        self._look_again_at = min(plan.retry_at or now + wait, now + wait)
        return self._quiet

    def _is_unchanged(self, names: Names, stamps: list[Hashable]) -> bool:
        """The cheapest test that the last decision still holds: the engines' stamps, or else one signal."""
        assert self._seen
        seen_names, seen_stamps, seen_signal = self._seen
        if (names.schemas, names.deferred) != (
            seen_names.schemas,
            seen_names.deferred,
        ) or time.time() >= self._look_again_at:
            return False
        if not any(self.workspace.config.engines[engine].capabilities.shared for engine in self._engines):
            return None not in stamps and stamps == seen_stamps
        node = self.workspace.graph.nodes[self.key]
        place = self._engines.index(node.engine)
        if stamps[place] is not None and stamps[place] == seen_stamps[place]:
            return True
        try:
            if seen_signal is None:
                return not self.workspace.engine(node.engine).kind(names.relation(self.key))
            return Observer(self.workspace, names).signal(node) == seen_signal
        except EngineError:
            return False
