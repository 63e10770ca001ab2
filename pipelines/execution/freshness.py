"""How long ago a watched table last got new data."""

import json
import time
from contextlib import nullcontext, suppress
from datetime import UTC, date, datetime
from functools import partial

from pipelines.core.builder import Verdict
from pipelines.core.engine import Engine, Row, earlier_signal
from pipelines.core.errors import EngineError, PipelinesError
from pipelines.core.graph import Freshness, Relation
from pipelines.core.naming import Names, stored_name
from pipelines.core.workspace import WorkspaceView
from pipelines.state.observer import Observer


def measure_lag(
    workspace: WorkspaceView, names: Names, key: str, signal: str | None = None, *, writable: bool = True
) -> float | None:
    """Seconds since the newest row was loaded, or None if the table has no rows.

    A time column says this. Without one, it is the time since a change to the table was first seen.
    """
    node, stream = workspace.graph.nodes[key], workspace.config.streams.get(key)
    engine, promise = workspace.engine(node.engine), workspace.graph.freshness.get(key, Freshness())
    loaded_at = promise.loaded_at or (engine.quote(stream.cursor) if stream and stream.cursor else None)
    if promise.problem:
        raise EngineError(f"{node.file}: {promise.problem}")
    if (loaded_at or promise.query) and (node.has_table or (node.external and node.sql)):
        table = engine.render(names.relation(key)) if node.has_table else f"({node.sql})"
        is_translated = promise.translated and bool(promise.loaded_at or promise.query)
        table = f"`{names.relation(key)}`" if is_translated else table
        where = f" WHERE {promise.filter}" if promise.filter else ""
        sql = table.join(promise.query) or f"SELECT max({loaded_at}) AS newest FROM {table}{where}"
        folder = workspace.config.folder_of(node.project)
        with nullcontext() if node.has_table else engine.reading_files(node.sql, folder):
            rows = _translated_rows(workspace, engine, sql) if is_translated else engine.query(sql)
        newest = next(iter(rows[0].values())) if rows else None
        if newest is None:
            return None
        if isinstance(newest, str):  # some engines give timestamps as text
            with suppress(ValueError):
                newest = datetime.fromisoformat(newest)
        if isinstance(newest, date):
            moment = newest if isinstance(newest, datetime) else datetime.combine(newest, datetime.min.time())
            return max(0.0, time.time() - moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    signal = signal or Observer(workspace, names).signal(node)
    schema, name = names.state_schema(engine.name), f"seen:{key}"
    seen = json.loads(engine.records.read(schema, [name]).get(name, "{}"))
    if seen.get("signal") not in (signal, earlier_signal(signal)):
        seen = {"format": 1, "signal": signal, "at": time.time()}
        if writable:
            engine.records.write(schema, {name: json.dumps(seen)})
    return time.time() - seen["at"]


def _translated_rows(workspace: WorkspaceView, engine: Engine, sql: str) -> list[Row]:
    from pipelines.googlesql import Script, Translator  # it is slow to import

    locate = partial(stored_name, workspace.config, engine.name)
    with Script(engine, Translator(engine.capabilities.dialect), Relation, locate) as script:
        try:
            return script.query(sql)
        except PipelinesError as error:
            raise EngineError(str(error)) from None


def judge_lag(promise: Freshness, lag: float | None) -> Verdict:
    if lag is None:
        return Verdict(passed=False, message="The stream is silent: it has no rows.")
    metadata = {"lag_seconds": round(lag, 3)}
    for limit, warning in ((promise.error_after, False), (promise.warn_after, True)):
        if limit is not None and lag > limit:
            message = (
                f"The stream is silent: its newest data is {lag:,.0f} s old, and the limit is {limit:,g} s."
            )
            return Verdict(passed=False, message=message, warning=warning, metadata=metadata)
    return Verdict(passed=True, metadata=metadata)
