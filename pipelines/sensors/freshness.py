"""Shows in Dagster when a table that something else writes last got data."""

import math
import time
from collections.abc import Hashable

from dagster import (
    AssetCheckSeverity,
    AssetKey,
    AssetObservation,
    DagsterInstance,
    MetadataValue,
)

from pipelines.core.builder import Verdict
from pipelines.core.errors import EngineError, UnreachableError
from pipelines.core.graph import PYTHON
from pipelines.dagster_internals.definitions import AssetCheckEvaluation
from pipelines.dagster_internals.status import carry_over_results
from pipelines.execution.freshness import judge_lag, measure_lag
from pipelines.sensors.new_data import COLUMNS, column_schema, last_reported, report_new_data
from pipelines.sensors.pacing import Budget, Turns
from pipelines.sensors.resting import UNREADABLE, Rest
from pipelines.sensors.run_requests import asset_key, check_key
from pipelines.state.observer import Observer
from pipelines.workspace import Workspace

_OBSERVATION_SECONDS = 60
_SLOWEST_LOOK_SECONDS = 1  # a slower look counts as this, so that the next is within a minute
_turns: dict[str, Turns] = {}  # by engine: Dagster ticks many sensors at once


class FreshnessReporter:
    """New data is reported as a materialization, which is what Dagster's freshness policies judge."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._stamp: Hashable = None
        self.signal: str | None = None  # the table's, at the last look
        self._empty_signal: str | None = None
        self._confirmed: int | None = None  # the id of the last report that was found to be right
        self._state: tuple[bool, bool, bool] | None = None
        self._is_result_hidden = False  # the UI shows no result that is older than the data
        self._observed_at = 0.0
        self._rest: Rest | None = None
        self._budget = Budget(share=0.02, most=1)  # without an index, finding the newest row is a scan
        self._look_budget = Budget(share=0.02, most=1)

    def report(self, instance: DagsterInstance, workspace: Workspace) -> bool:
        """Returns whether it looked."""
        if workspace.graph.nodes[self.key].tool == PYTHON:  # the team's own asset reports its builds
            return True
        self._rest = rest = self._rest or Rest.for_table(workspace, self.key)
        with rest.stored_in(instance, f"freshness/{self.key}"):
            # With no promise to judge, looking can wait: a run reports the data that it reads.
            can_wait = self._look_budget.is_spent and self.key not in workspace.graph.freshness
            if is_due := not (rest.is_resting or can_wait):
                self._look(instance, workspace, rest)
        return is_due

    def _look(self, instance: DagsterInstance, workspace: Workspace, rest: Rest) -> None:
        promise, key = workspace.graph.freshness.get(self.key), asset_key(workspace.graph, self.key)
        try:
            newest = self._newest_data(instance, workspace)
        except EngineError as error:
            self._stamp = None
            if not isinstance(error, UnreachableError):
                rest.note(UNREADABLE)
            if promise:
                self._publish(
                    instance, key, Verdict(False, message=f"It cannot be reached: {error}", errored=True)
                )
            raise
        rest.note(self.signal)
        if promise:
            self._publish(instance, key, judge_lag(promise, newest and max(0.0, time.time() - newest)))

    def _newest_data(self, instance: DagsterInstance, workspace: Workspace) -> float | None:
        """Its Unix time. The table's rows are read only after a change, so a quiet one costs nothing."""
        key, node = self.key, workspace.graph.nodes[self.key]
        engine = workspace.engine(node.engine)
        last = last_reported(instance, asset_key(workspace.graph, key))
        newest, last_id = (last.record.timestamp, last.record.storage_id) if last else (None, None)
        stamp = engine.signals.stamp() if node.has_table else None  # files change with no sign in the engine
        if stamp is not None and (stamp, last_id) == (self._stamp, self._confirmed):
            return newest
        names, seen_at = workspace.names(create=True), time.time()
        with _turns.setdefault(node.engine, Turns(1)).take(), engine.hold():
            started = time.monotonic()
            self.signal = signal = Observer(workspace, names).arrival(node)
            self._look_budget.spend(min(time.monotonic() - started, _SLOWEST_LOOK_SECONDS))
            is_same = bool(last and signal and last.shows(signal))
            is_settled = is_same and last and (not last.is_provisional or last_id == self._confirmed)
            is_due = signal not in (None, self._empty_signal) and not is_settled
            is_promised = key in workspace.graph.freshness
            if is_due and is_promised and self._budget.is_spent:
                return newest
            started = time.monotonic()
            lag = measure_lag(workspace, names, key, signal) if is_due and is_promised else 0.0
            self._budget.spend(time.monotonic() - started)
            columns = engine.columns(names.relation(key)) if is_due and node.has_table else {}
        self._stamp, self._confirmed = stamp, last_id
        if lag is None:
            self._empty_signal = signal
        if not is_due or signal is None or lag is None:
            return newest
        metadata = {COLUMNS: MetadataValue.table_schema(column_schema(node, columns))} if columns else {}
        if last and is_same and not is_promised and last.metadata == metadata:
            return newest
        now = time.time()
        # The UI dates the freshness check to the whole second, and hides it if the data is any newer.
        at = min(now - lag, math.floor(now) - 0.001) if is_promised else seen_at
        graph = workspace.graph
        report_new_data(instance, graph, key, signal, metadata, seen_at=seen_at, arrived_at=at)
        self._is_result_hidden = True
        if new := last_reported(instance, asset_key(graph, key)):
            self._confirmed = new.record.storage_id if new.shows(signal) else None
            if last and is_same:
                checks = [check_key(graph, check.id) for check in graph.checks_on[key]]
                carry_over_results(instance, checks, last.record, new.record)
        return at

    def _publish(self, instance: DagsterInstance, key: AssetKey, verdict: Verdict) -> None:
        state = (verdict.passed, verdict.warning, verdict.errored)
        if state != self._state or self._is_result_hidden:
            self._is_result_hidden = False
            instance.report_runless_asset_event(
                AssetCheckEvaluation(
                    asset_key=key,
                    check_name="freshness",
                    passed=verdict.passed,
                    severity=AssetCheckSeverity.WARN if verdict.warning else AssetCheckSeverity.ERROR,
                    description=verdict.message or None,
                    metadata=verdict.metadata,
                )
            )
        if state != self._state or time.time() - self._observed_at >= _OBSERVATION_SECONDS:
            status = "unreachable" if verdict.errored else "fresh" if verdict.passed else "silent"
            instance.report_runless_asset_event(
                AssetObservation(key, metadata={**verdict.metadata, "status": status})
            )
            self._observed_at = time.time()
        self._state = state
