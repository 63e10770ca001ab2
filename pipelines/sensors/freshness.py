"""Shows in Dagster when a table that something else writes last got data."""

import time
from collections.abc import Hashable

from dagster import AssetCheckSeverity, AssetKey, AssetMaterialization, AssetObservation, DagsterInstance

from pipelines.core.builder import Verdict
from pipelines.core.errors import EngineError
from pipelines.core.fingerprints import fingerprint
from pipelines.dagster_internals.definitions import AssetCheckEvaluation
from pipelines.dagster_internals.sensors import report_materialization
from pipelines.execution.freshness import judge_lag, measure_lag
from pipelines.sensors.run_requests import asset_key
from pipelines.state.observer import Observer
from pipelines.workspace import Workspace

_SIGNAL_TAG = "pipelines/signal"
_OBSERVATION_SECONDS = 60


class FreshnessReporter:
    """New data is reported as a materialization, which is what Dagster's freshness policies judge."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._stamp: Hashable = None
        self._empty_signal: str | None = None
        self._state: tuple[bool, bool, bool] | None = None
        self._observed_at = 0.0

    def report(self, instance: DagsterInstance, workspace: Workspace) -> None:
        promise, key = workspace.graph.freshness.get(self._key), asset_key(workspace.graph, self._key)
        try:
            newest = self._newest_data(instance, workspace)
        except EngineError as error:
            self._stamp = None
            if promise:
                self._publish(
                    instance, key, Verdict(False, message=f"It cannot be reached: {error}", errored=True)
                )
            raise
        if promise:
            self._publish(instance, key, judge_lag(promise, newest and max(0.0, time.time() - newest)))

    def _newest_data(self, instance: DagsterInstance, workspace: Workspace) -> float | None:
        """Its Unix time. The table's rows are read only after a change, so a quiet one costs nothing."""
        key, node = self._key, workspace.graph.nodes[self._key]
        engine = workspace.engine(node.engine)
        last = instance.get_latest_materialization_event(asset_key(workspace.graph, key))
        stamp = engine.signals.stamp() if node.has_table else None  # files change with no sign in the engine
        if stamp is not None and stamp == self._stamp:
            return last and last.timestamp
        names = workspace.names(create=True)
        with engine.hold():
            exists = not node.has_table or engine.kind(names.relation(key))
            signal = Observer(workspace, names).signal(node) if exists else None
            reported = last and last.asset_materialization and (last.asset_materialization.tags or {})
            is_new = signal not in (None, self._empty_signal) and not (
                reported and reported.get(_SIGNAL_TAG) == fingerprint(signal)
            )
            is_promised = key in workspace.graph.freshness
            lag = measure_lag(workspace, names, key, signal) if is_new and is_promised else 0.0
        self._stamp = stamp
        if lag is None:
            self._empty_signal = signal
        if not is_new or signal is None or lag is None:
            return last and last.timestamp
        event = AssetMaterialization(
            asset_key(workspace.graph, key), "New data.", tags={_SIGNAL_TAG: fingerprint(signal)}
        )
        report_materialization(instance, event, at := time.time() - lag)
        return at

    def _publish(self, instance: DagsterInstance, key: AssetKey, verdict: Verdict) -> None:
        state = (verdict.passed, verdict.warning, verdict.errored)
        if state != self._state:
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
