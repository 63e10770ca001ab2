"""Adds to an incremental model's table, once the table that would result has passed its checks."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from pipelines.core.builder import Attempt, Built
from pipelines.core.errors import EngineError, UnreachableError, UsageError
from pipelines.core.graph import Relation
from pipelines.core.windows import Window
from pipelines.engines.risingwave.dbt import hooks
from pipelines.engines.risingwave.dbt.adapter import NOTHING, holding_rows, rewriting
from pipelines.engines.risingwave.dbt.dbt_internals import add_to_cache, project_macros
from pipelines.engines.risingwave.dbt.deployment import Deployment
from pipelines.engines.risingwave.dbt.tables import publish_table
from pipelines.engines.risingwave.dbt.upsert import Upsert, key_parts, not_updated
from pipelines.engines.risingwave.rows import digest, refill
from pipelines.state.window_inputs import time_column

_STRATEGIES = ("default", "append", "delete+insert", "merge", "microbatch")
# A project that defines one of these has its own idea of what dbt's strategies do.
_STRATEGY_MACRO = re.compile(
    r"(\w+__)?get_(incremental_(default|append|delete_insert|merge|microbatch)|(delete_insert_)?merge)_sql"
)


class Increment:
    """One build of an incremental whose table exists. `implied` is added to its config."""

    def __init__(self, job: Deployment, implied: Mapping[str, Any]) -> None:
        self._job = job
        self._engine = engine = job.engine
        self._implied = implied
        self._strategy = self._setting("incremental_strategy") or "default"
        self._policy = self._setting("on_schema_change")
        self._upsert = Upsert(
            engine.render(job.target),
            engine.quote(job.target.name),
            key=key_parts(self._setting("unique_key")) if self._strategy != "append" else (),
            predicates=self._setting("predicates") or self._setting("incremental_predicates") or (),
            merges=self._strategy in ("merge", "microbatch"),
        )

    def _setting(self, name: str) -> Any:
        return self._implied.get(name, self._job.config.get(name))

    def build(self, attempt: Attempt) -> Built:
        if attempt.batch and (attempt.batch.replaces or not self._upsert.key):
            self._clear(attempt.batch.windows[0])
        with self._job.cleaning_up():
            build = self._build_in_a_copy if self._needs_a_copy(attempt) else self._build_from_new_rows
            built = build(attempt)
        return replace(built, from_scratch=False)

    def _time(self, table: Relation) -> str:
        assert self._job.node.windows
        written = self._job.node.windows.column
        if not (time := time_column(self._engine, written, self._engine.columns(table))):
            raise UsageError(f"Its event_time is {written}, and its table has no such column.")
        return time[0]

    def _clear(self, window: Window) -> None:
        """Has the write delete all of a window's old rows."""
        self._upsert = self._upsert._replace(window=window.condition(self._time(self._job.target)))

    def _is_predictable(self) -> bool:
        """Whether `Upsert` says what the model does with its new rows."""
        job, upsert = self._job, self._upsert
        if self._strategy not in _STRATEGIES or any(
            map(_STRATEGY_MACRO.fullmatch, project_macros(job.runner))
        ):
            return False
        return bool(upsert.key) or not job.node.in_batches  # dbt refuses a microbatch model with no key

    def _needs_a_copy(self, attempt: Attempt) -> bool:
        job = self._job
        if not self._is_predictable() or (job.is_checked and job.hook_effects("post_hook").early):
            return True
        # Readers must not see a pre-hook's change without the new rows, nor a retry repeat it.
        return (attempt.has_checks or not self._upsert.key) and bool(job.hook_effects("pre_hook").early)

    def _build_in_a_copy(self, attempt: Attempt) -> Built:
        """Lets the project's own SQL write to a copy of the table, as its writes cannot be rolled back."""
        job = self._job
        kept = f" WHERE ({self._upsert.window}) IS NOT TRUE" if self._upsert.window else ""
        copy = self._stage("TABLE", f"SELECT * FROM {self._upsert.table}{kept}")
        add_to_cache(job.runner, copy, "table")
        with rewriting(hooks.redirect(job.target, self._engine.render(copy))):
            job.run_dbt(staging=copy, config=self._implied)
        return publish_table(job, attempt, copy, is_copy=True)

    def _build_from_new_rows(self, attempt: Attempt) -> Built:
        job, engine = self._job, self._engine
        if not (rows := self._new_rows()):
            return Built(changed=False)
        have, given = engine.columns(job.target), engine.columns(rows)
        wanted = self._columns_after(have, given)
        rows = self._fitted(rows, given, have, wanted)
        if not have.items() <= wanted.items():  # a column goes, or changes its type
            return publish_table(job, attempt, self._stage("TABLE", self._result(rows, wanted)), is_copy=True)

        invalidated = job.check_columns(wanted) if wanted != have else frozenset()
        preview = self._stage("VIEW", self._result(rows, wanted)) if attempt.has_checks else None
        attempt.check(preview)
        if preview:
            engine.drop(preview)
        if not (self._upsert.key or self._upsert.window) and wanted == have:
            return Built(metadata={"rows_affected": self._write(rows)})
        ready = job.mark_ready(rows, "rows")  # the write takes several statements
        count = self._write(ready)
        engine.drop(ready)
        return Built(metadata={"rows_affected": count}, invalidated=invalidated)

    def _new_rows(self) -> Relation | None:
        """Has dbt run the model's query into a staging table. None if its materialization made none."""
        held: list[Relation] = []

        def hold(rows: Relation) -> str:
            held.append(rows)
            return NOTHING

        policy = "fail" if self._policy == "fail" else "ignore"
        with holding_rows(hold):
            self._job.run_dbt(config={**self._implied, "on_schema_change": policy})
        return held[0] if held else None

    def _columns_after(self, have: dict[str, str], given: dict[str, str]) -> dict[str, str]:
        if self._policy == "sync_all_columns":
            return {name: given[name] for name in {**have, **given} if name in given}
        if self._policy == "append_new_columns":
            return {**have, **given, **have}
        if missing := [name for name in have if name not in given]:
            raise UsageError(
                f"The query no longer gives the column {', '.join(missing)} of {self._job.target}. "
                "Set on_schema_change, or run a full refresh."
            )
        return have

    def _fitted(
        self, rows: Relation, given: dict[str, str], have: dict[str, str], wanted: dict[str, str]
    ) -> Relation:
        """The rows as they will be stored, so that no cast can fail once old rows have been deleted."""
        quote, upsert = self._engine.quote, self._upsert
        shared = {name: kind for name, kind in wanted.items() if name in given}
        kept = []
        if upsert.merges and upsert.key:
            only, excluded = self._setting("merge_update_columns"), self._setting("merge_exclude_columns")
            left = not_updated(list(wanted), only, excluded)
            kept = [name for name in wanted if name in have and (name in left or name not in given)]
        if shared == given and not kept:
            return rows
        values, source = self._values(given, shared), self._engine.render(rows)
        if kept:
            return self._stage("TABLE", upsert.merged(source, values, list(map(quote, kept))))
        return self._stage("TABLE", _select(values, source))

    def _values(self, given: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
        """SQL for each wanted column, from a table that has the given ones."""
        values = {}
        for name, kind in wanted.items():
            column = self._engine.quote(name)
            cast = f"CAST({column if name in given else 'NULL'} AS {kind})"
            values[column] = column if given.get(name) == kind else cast
        return values

    def _result(self, rows: Relation, wanted: Mapping[str, str]) -> str:
        """A query for the old rows that stay, and the new ones."""
        engine, upsert = self._engine, self._upsert
        old, new = (
            _select(self._values(engine.columns(table), wanted), engine.render(table))
            for table in (self._job.target, rows)
        )
        if upsert.window:
            old += f" WHERE ({upsert.window}) IS NOT TRUE"
        if upsert.key:
            old = (
                f"SELECT * FROM ({old}) AS {upsert.alias} WHERE NOT {upsert.is_replaced(engine.render(rows))}"
            )
        return f"{old} UNION ALL {new}"

    def _stage(self, kind: str, query: str) -> Relation:
        staging = self._job.new_name()
        self._engine.execute(f"CREATE {kind} {self._engine.render(staging)} AS {query}")
        return staging

    def _write(self, rows: Relation) -> int:
        engine, table = self._engine, self._upsert.table
        columns, have = engine.columns(rows), engine.columns(self._job.target)
        for name in (name for name in columns if name not in have):
            engine.execute(f"ALTER TABLE {table} ADD COLUMN {engine.quote(name)} {columns[name]}")
        statements = self._upsert.statements(engine.render(rows), list(map(engine.quote, columns)))
        with engine.one_flush():
            return [int(engine.execute(statement)["rows_affected"]) for statement in statements][-1]

    def resume(self, *, appends: bool) -> None:
        """Finishes writing checked rows that a run left when it was cut off.

        Without `appends`, rows that have no key are dropped, as the build that follows computes them again.
        """
        job, engine = self._job, self._engine
        for ready, state in job.ready_tables().items():
            try:
                if state == "whole" and job.has_begun(ready):
                    refill(engine, job.target, ready, engine.columns(ready))
                elif state == "rows" and job.node.windows and not job.node.in_batches:
                    self._replace_window(ready)
                elif state == "rows" and (appends or self._upsert.key) and not self._has_arrived(ready):
                    self._write(ready)
            except UnreachableError:
                raise
            except EngineError as error:
                raise EngineError(
                    f"An earlier run began to write the rows of {ready}, which cannot be written: {error}\n"
                    "Remove the cause, correct the rows in that table, or run a full refresh."
                ) from None
            engine.drop(ready)

    def _replace_window(self, rows: Relation) -> None:
        """The rows of a model that opts in are all in one window, which its inputs may no longer give."""
        windowing, upsert = self._job.node.windows, self._upsert
        query = f"SELECT min({self._time(rows)}) AS first FROM {self._engine.render(rows)}"
        if windowing and (first := self._engine.query(query)[0]["first"]):
            self._clear(windowing.window(windowing.number_at(datetime.fromisoformat(str(first)))))
            self._write(rows)
        self._upsert = upsert

    def _has_arrived(self, rows: Relation) -> bool:
        engine, columns = self._engine, self._engine.columns(rows)
        if not columns.keys() <= engine.columns(self._job.target).keys():
            return False
        select = f"SELECT {digest(engine, columns)} AS d FROM"
        absent = f"{select} {engine.render(rows)} EXCEPT {select} {self._upsert.table}"
        return not engine.query(f"SELECT 1 FROM ({absent}) AS absent LIMIT 1")


def _select(values: Mapping[str, str], table: str) -> str:
    return f"SELECT {', '.join(f'{value} AS {name}' for name, value in values.items())} FROM {table}"
