"""Brings the signals in release 0.1.0's records to today's form, so that the upgrade builds nothing."""

from contextlib import suppress
from dataclasses import replace

from pipelines.core.engine import Engine, earlier_signal
from pipelines.core.errors import EngineError
from pipelines.core.graph import Node, by_engine, reachable
from pipelines.core.naming import Names
from pipelines.core.observation import Observation
from pipelines.core.records import Record
from pipelines.core.workspace import WorkspaceView
from pipelines.state.records import StepRecords


def has_earlier_signal(engine: Engine, record: Record) -> bool:
    """Whether a transfer's record holds its table's signal in the old form."""
    signal = record.detail.get("signal")
    return engine.signals.is_extended and bool(signal) and signal == earlier_signal(str(signal))


def upgrade_records(observed: Observation) -> None:
    """Wherever a record matches the old form of a present signal, gives it the new form, in memory."""
    _adopt_columns(observed)
    signals = {key: earlier_signal(s) for key, s in observed.signals.items() if earlier_signal(s)}
    earlier = replace(observed, signals=signals)
    if earlier.signals == observed.signals:
        return
    graph = observed.graph
    showing = reachable(observed.signals, graph.views_of)  # the tables with a signal, and the views over them
    versions = {(key, earlier.version(key)): observed.version(key) for key in showing}
    for step, record in observed.records.items():
        changes: dict = {}
        if any(pair in versions for pair in record.inputs.items()):
            changes["inputs"] = {key: versions.get((key, old), old) for key, old in record.inputs.items()}
        if old := earlier.signals.get(step.id):
            if record.signal == old:
                changes["signal"] = observed.signals[step.id]
            if record.detail.get("signal") == old:
                changes["detail"] = {**record.detail, "signal": observed.signals[step.id]}
        if changes and (upgraded := replace(record, **changes)) != record:
            observed.records[step] = upgraded
            observed.before_upgrade.setdefault(step, record)


def _adopt_columns(observed: Observation) -> None:
    """Release 0.1.0 recorded no columns for a wildcard, or for what an untranslated dbt view reads."""
    without_columns = replace(observed, column_hashes={})
    for view, record in observed.records.items():
        keys = [k for k in view.reads if view.translated or k.endswith("*")] if isinstance(view, Node) else ()
        if keys and observed.column_hashes:
            bare, now = without_columns.inputs(view), observed.inputs(view)
            if adopted := {k: now[k] for k in keys if bare.get(k) == record.inputs.get(k) != now.get(k)}:
                observed.records[view] = replace(record, inputs={**record.inputs, **adopted})
                observed.before_upgrade[view] = record


def store_upgraded_records(workspace: WorkspaceView, names: Names, observed: Observation) -> None:
    """Until they are stored, a change that only the new form shows would be taken for the upgrade."""
    store = StepRecords(workspace, names)
    for name, steps in by_engine(observed.before_upgrade).items():
        with suppress(EngineError):  # the next look tries again, as it does if a run has the claim
            if claim := workspace.engine(name).claims.take(names.state_schema(name), [s.id for s in steps]):
                try:
                    same = [s for s, now in store.read(steps).items() if now == observed.before_upgrade[s]]
                    store.write({step: observed.records[step] for step in same})
                finally:
                    claim.release()
