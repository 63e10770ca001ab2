"""Watches one stream, for its sensor and for the worker alike."""

import re
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace

from pipelines.core.config import Config
from pipelines.core.errors import EngineError, UnreachableError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import PYTHON, Check, Step, asset_of
from pipelines.core.hints import Hint
from pipelines.core.implicit import InputKind, input_named
from pipelines.core.naming import Names
from pipelines.core.observation import Observation
from pipelines.core.planner import Plan, Planner
from pipelines.core.records import Record
from pipelines.core.requests import Forecast, Request, steps_request, stream_request
from pipelines.sensors.pacing import ExactLooks
from pipelines.sensors.resting import RESTING, UNREADABLE, Rest
from pipelines.state.estimates import Estimates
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
    forecast: Forecast | None = None


class _UnreadableStream(UnreachableError):
    """The engine answers, but refuses the query."""


class StreamWatch:
    """Asks the planner what a stream's new data calls for, and skips the asking while nothing changes."""

    def __init__(self, workspace: Workspace, key: str, also: Collection[str] = ()) -> None:
        """`also` are sources that the stream feeds by way of assets outside the graph."""
        self.workspace = workspace
        self.key = key
        graph, config = workspace.graph, workspace.config
        self._request = stream_request(graph, key, *(graph.nodes.keys() & also))
        steps = graph.with_needs(graph.steps(self._request.ids))
        # Every asset that it may ask to have built or checked.
        self.assets = {key, *(asset_of(s) for s in steps if isinstance(s, Check) or not s.external)}
        self.engines = sorted({graph.nodes[asset].engine for asset in self.assets})
        billed = any(config.engines[engine].capabilities.billed for engine in self.engines)
        interval = config.streams[key].min_interval
        default = _BILLED_INTERVAL_SECONDS if billed else _DEFAULT_INTERVAL_SECONDS
        self.min_interval = default if interval is None else interval
        self.engine = graph.nodes[key].engine
        self._source = config.engines[self.engine].capabilities
        self._quiet: Decision | None = None  # the last decision, if it was that there is nothing to do
        self._seen: tuple[Names, list[Hashable], str | None] | None = None
        self._look_again_at = 0.0
        self._look_seconds: deque[float] = deque(maxlen=3)
        self.rest = Rest.for_table(workspace, key)
        self._signal: str | None = None  # the stream's, at the last full look
        self._records: dict[Step, Record] = {}  # as of the last full look
        self._new_signal: str | None = None  # the stream's, if reading it is what led to this full look
        others = (config.engines[engine] for engine in self.engines if engine != self.engine)
        self._others_rest = max((each.capabilities.quiet_seconds for each in others), default=0)
        self._large: dict[str, Hint] = {}  # the large tables of the last look
        self._exact = ExactLooks()
        self._exact_names: Names | None = None  # those of the tables that it paces

    @property
    def seconds_quiet(self) -> float:
        """How long the last decision stands if nothing is written."""
        if not self._quiet:
            return 0
        full_look = self._look_again_at - time.time()
        return min(full_look, self._exact.seconds_left) if self._large else full_look

    @property
    def awaits_a_commit(self) -> bool:
        """Whether only word of a write would start the wait for its next exact look."""
        return bool(self._large) and not self._exact.is_owed

    def pause_after_look(self, seconds: float) -> float:
        """How long to wait after a look that took this long and found nothing."""
        if not self._source.shared:
            return self._source.poll_seconds
        # Watching must not become a server's main load, and need not be much quicker than the pace.
        paced = self.min_interval if self._source.billed else self.min_interval / 10
        self._look_seconds.append(seconds)  # one slow look must not delay the next event fourfold
        return max(self._source.poll_seconds, paced, 4 * min(self._look_seconds))

    def decide(self, busy: Callable[[Names, Collection[Step]], Collection[Step]]) -> Decision:
        """What to build now. `busy` says which of some steps other runs are about to take."""
        if self.rest.is_resting:
            return self._quiet or Decision(None, RESTING)
        try:
            decision = self._decide(busy)
        except _UnreadableStream as error:
            self._quiet, self._look_again_at = Decision(None, str(error)), 0
            self.rest.note(UNREADABLE)
            raise
        # Only new data counts, or the retries of a failure would never rest.
        self.rest.note(self._signal, is_settled=bool(self._quiet))
        return decision

    def _decide(self, busy: Callable[[Names, Collection[Step]], Collection[Step]]) -> Decision:
        workspace, names = self.workspace, self.workspace.names(create=False)
        stamps = [workspace.engine(engine).signals.stamp() for engine in self.engines]
        if not names.has_same_tables(self._exact_names):
            self._exact, self._exact_names = ExactLooks(), names
        commits = self._commits()
        if self._large:
            self._exact.note(commits)
        self._new_signal = None
        if self.seconds_quiet > 0 and self._quiet and self._is_unchanged(names, stamps):
            return self._quiet
        self._quiet = None
        planner, now = Planner(names, self._request), time.time()
        observed, plan = self._look(names, planner, now, commits)
        self._signal, self._records = observed.signals.get(self.key), observed.records
        if plan.steps and (taken := busy(names, plan.steps)):
            plan = planner.plan(observed, now=now, busy=taken)
            if not plan.steps:
                return Decision(None, "A run is building these tables. New data will follow in one run.")
        self._exact.note_no_run()
        if self.key in observed.missing:
            reason = f"{self.key} does not exist yet."
        elif plan.steps:
            step, why = next(iter(plan.steps.items()))
            self._exact.note_run(is_exact=not observed.is_quick)
            request = replace(steps_request(plan.steps), quick=observed.is_quick and bool(observed.hints))
            return Decision(request, f"{step.id}: {why}.", self._forecast(observed, plan, now))
        elif plan.waiting:
            blocker = next(iter(plan.waiting.values())).id
            reason = observed.unreadable.get(blocker) or f"{blocker} failed, and will be tried again."
        else:
            reason = f"{self.key} has no new data, and all that it feeds is up to date."
        self._quiet, self._seen = Decision(None, reason), (names, stamps, self._signal)
        wait = max(_FULL_LOOK_SECONDS, self.min_interval)
        if self._others_rest and not observed.unreadable:  # a full look would wake another engine's warehouse
            wait = max(wait, self._others_rest - now % self._others_rest)
        self._look_again_at = min(plan.retry_at or now + wait, now + wait)
        return self._quiet

    def _forecast(self, observed: Observation, plan: Plan, now: float) -> Forecast | None:
        if any(step.tool == PYTHON for step in plan.may_run):  # such a run has several stages
            return None
        nodes = (observed.graph.nodes[key] for key in observed.signals.keys() - observed.hints.keys())
        signals = {
            node.key: observed.signals[node.key]
            for node in nodes
            if node.watched and not self.workspace.engine(node.engine).signals.knows_outside_writes
        }
        versions = {step.id: record.version for step, record in observed.records.items()}
        return Forecast(frozenset(step.id for step in plan.may_run), signals, versions, now)

    def _look(
        self, names: Names, planner: Planner, now: float, commits: Hashable
    ) -> tuple[Observation, Plan]:
        """A quick look, or an exact one if there are large tables and it is their turn."""
        observed = self._observe(names, planner, quick=True)
        was_large, self._large = self._large, observed.hints
        if not self._large:
            return observed, planner.plan(observed, now=now)
        if was_large.keys() != self._large.keys():
            commits = self._commits()
        self._exact.note(commits, self._large)
        if self._exact.seconds_left > 0:
            return observed, planner.plan(observed, now=now)
        if any(record.estimated for record in observed.records.values()):
            # These steps must run again whatever a scan would show, and their run scans.
            exact = replace(observed, is_quick=False)
            if (plan := planner.plan(exact, now=now)).steps:
                return exact, plan
        if self._exact.put_off(layout := self._layout(names, observed)):
            return observed, planner.plan(observed, now=now)
        with self._exact.scanning(commits, self._large):
            observed = self._observe(names, planner, quick=False)
        self._large = observed.hints
        if not (plan := planner.plan(observed, now=now)).steps and observed.records:
            Estimates(self.workspace, names).store_exact_looks(observed)
        if plan.steps or observed.unreadable:
            # No quick look will show what this one found or could not read, and its run may never start.
            self._exact.note(None)
        else:
            self._exact.note(self._commits())
            self._exact.note_nothing_found(layout)
        return observed, plan

    def _layout(self, names: Names, quick: Observation) -> Hashable:
        """That of the tables which only an exact look scans. None if it is unknown for any."""
        nodes = names.graph.nodes
        copied = {k for key in self.assets if nodes[key].tool == "transfer" for k in (key, *nodes[key].reads)}
        implicit = (input_named(name) for record in quick.records.values() for name in record.implicit or ())
        if any(read.kind is InputKind.ROWS for read in implicit):  # tables outside the graph are scanned too
            return None
        layouts = []
        for key in sorted(self._large.keys() | copied):
            with suppress(EngineError):
                if layout := self.workspace.engine(nodes[key].engine).signals.layout(names.relation(key)):
                    layouts.append(layout)
                    continue
            return None
        return tuple(layouts)

    def _observe(self, names: Names, planner: Planner, *, quick: bool) -> Observation:
        signals = {self.key: self._new_signal} if quick and self._new_signal else {}
        recent = Observation(names.graph, self._records, signals=signals) if signals else None
        observed = Observer(self.workspace, names).observe_again(planner.scope, recent, quick=quick)
        if self.key in observed.unreadable:
            kind = UnreachableError if self.engine in observed.unreachable else _UnreadableStream
            raise kind(f"{self.key} cannot be reached: {observed.unreadable[self.key]}")
        store_upgraded_records(self.workspace, names, observed)
        return observed

    def _commits(self) -> Hashable:
        """Differs after any write to an engine that has one of the large tables. None if unknown."""
        engines = sorted({self.workspace.graph.nodes[key].engine for key in self._large})
        with suppress(EngineError):
            commits = tuple(self.workspace.engine(name).signals.commits() for name in engines)
            return None if None in commits else commits
        return None

    def _is_unchanged(self, names: Names, stamps: list[Hashable]) -> bool:
        """The cheapest test that the last decision still holds: the engines' stamps, or else one signal."""
        assert self._seen
        seen_names, seen_stamps, seen_signal = self._seen
        if not names.has_same_tables(seen_names):
            return False
        if not any(self.workspace.config.engines[engine].capabilities.shared for engine in self.engines):
            return None not in stamps and stamps == seen_stamps
        node = self.workspace.graph.nodes[self.key]
        place = self.engines.index(node.engine)
        if stamps[place] is not None and stamps[place] == seen_stamps[place]:
            return True
        try:
            if seen_signal is None:
                return not self.workspace.engine(node.engine).kind(names.relation(self.key))
            observer = Observer(self.workspace, names)
            if self.key in self._large:
                hint, seen = observer.hints([self.key]).get(self.key), self._large[self.key]
                return hint is not None and (hint.token, hint.activity) == (seen.token, seen.activity)
            self._new_signal = observer.signal(node)
            return self._new_signal == seen_signal
        except EngineError:
            return False
