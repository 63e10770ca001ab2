"""SQLX on BigQuery. A build is one script, unless it has to be staged."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

from google.api_core.exceptions import Forbidden

from pipelines.core.builder import Attempt, Built
from pipelines.core.engine import Row, Stats
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.engines.bigquery import table_facts
from pipelines.engines.bigquery.engine import BigQueryEngine
from pipelines.engines.bigquery.jobs import total_cost
from pipelines.engines.bigquery.table_facts import CLUSTERING, PARTITIONING
from pipelines.engines.bigquery.table_options import apply_metadata, create_clauses, has_layout
from pipelines.engines.bigquery.target import ROW_POLICY, Target
from pipelines.sql.effects import Write, target_of, without_writes, writes
from pipelines.sql.scripts import script_of, statements
from pipelines.tools.dataform.actions import Action
from pipelines.tools.dataform.backend import Backend
from pipelines.tools.dataform.tables import SchemaChange, TableBuild, merge, quoted, schema_change, upsert
from pipelines.tools.dataform.windows import with_literal_bounds

_KINDS = {"incremental": "table", "assertion": "view"}
_LAYOUT_KEYS = {PARTITIONING: "partitionBy", CLUSTERING: "clusterBy"}
_CHANGES_DATA = re.compile(
    r"(INSERT|UPDATE|DELETE|MERGE|TRUNCATE|DROP\s+TABLE|CREATE\s+OR\s+REPLACE\s+TABLE)\b"
    r"|ALTER\b.*\b(ADD|DROP|RENAME)\s+COLUMN\b",
    re.IGNORECASE | re.DOTALL,
)


class BigQueryBackend(Backend[BigQueryEngine]):
    """Runs a project's SQL as it is written, changing only the names of its tables."""

    def _resolved(self, sql: str) -> str:
        return self._resolver.rewrite(sql, self._engine.render)

    def write(self, build: TableBuild, attempt: Attempt) -> Built:
        own_policies = bool(ROW_POLICY.search(build.before + build.after))
        target = Target(self._engine, build.relation, own_policies=own_policies)
        is_held = _can_be_split(build) and not _changes_own_data(build)
        checks = attempt.has_checks and is_held
        has_rows = build.stored_as == "table"
        stages = target.can_be_staged or bool(build.window and checks and not target.old)
        stages = stages and has_rows and build.action.bigquery.get("tableFormat") != "ICEBERG"
        declared = [part for part, key in _LAYOUT_KEYS.items() if build.action.bigquery.get(key)]
        kept = target.outside_layout(declared, attempt)
        with self._engine.builds.building(build.relation):
            if build.window and (writes(build.before) or not is_held):
                attempt.before_append()  # its operations must not overlap another window's
            if build.incremental and (is_held if build.window else stages and checks):
                built = self._add_staged_rows(build, attempt, target, checks=stages and checks)
            elif stages and not build.incremental and (checks or self._would_lose_settings(build, target)):
                built = self._replace_by_staging(
                    build, attempt if checks or not attempt.has_checks else None, target, kept
                )
            else:
                built = self._write_directly(build, attempt, target)
            if build.window and built.hooks_follow:  # they may use the window, which is safe to write again
                self._run_post_operations(build)
                built = replace(built, hooks_follow=False)
        apply_metadata(self._engine, build.action, build.relation)
        if build.incremental:
            return replace(
                built, detail={key: attempt.detail[key] for key in attempt.detail.keys() & {"layout"}}
            )
        return replace(built, detail={**built.detail, "layout": declared}) if has_rows else built

    def finish(self, build: TableBuild) -> None:
        after = self._resolved(build.after)
        # An append whose run died may have gone on to its post-operations, in the same script.
        if after and after not in self._engine.builds.finished_sql.pop(build.relation, ""):
            self._run_post_operations(build)
        apply_metadata(self._engine, build.action, build.relation)

    def _run_post_operations(self, build: TableBuild) -> None:
        self._engine.execute(self._resolved(script_of(without_writes(build.before), build.after)))

    def _would_lose_settings(self, build: TableBuild, target: Target) -> bool:
        return target.is_protected or (not self._fits(build) and _can_be_split(build))

    def _fits(self, build: TableBuild) -> bool:
        """Whether CREATE OR REPLACE will do. It cannot change the kind or the layout of what is there."""
        kind = _KINDS.get(build.action.kind, build.action.kind)
        return not build.existing or (
            build.existing == kind and has_layout(self._engine, build.action, build.relation)
        )

    def _write_directly(self, build: TableBuild, attempt: Attempt, target: Target) -> Built:
        """One script does it all, unless it is an append whose post-operations can run apart.

        A script that ends with its write has landed only if it passed, which the next run can always learn.
        """
        source = f"(\n{self._resolved(build.query)})"
        change = self._schema_change(build) if build.incremental else SchemaChange({}, [], [])
        if build.incremental:
            main = self._add_rows(build, target, build.relation, source, change.written)
        else:
            main = [] if self._keeps_itself_fresh(build, attempt) else self._replace(build, attempt)
        # After a crash, an append is found by its serial id. Any other write joins the dead run's job.
        appends = build.action.kind == "incremental" and not build.action.unique_key
        hooks_follow = appends and bool(build.after) and _can_be_split(build)
        after = "" if hooks_follow else self._resolved(build.after)
        script = script_of(self._resolved(build.before), *main, after)
        with self._new_columns(build.relation, change), self._engine.builds.writing(goes_on=bool(after)):
            job_key = None if appends or build.window else attempt.job_key
            stats = self._engine.execute(script, job_key=job_key) if script else {}
        if not build.incremental:
            target.restore_descriptions()
        detail: dict[str, object] = {"whole": True} if hooks_follow and not build.incremental else {}
        if build.action.kind == "materialized_view":
            detail["made_on"] = self._inputs_version(build)
        return Built(
            from_scratch=not build.incremental, metadata=stats, detail=detail, hooks_follow=hooks_follow
        )

    def _replace_by_staging(
        self, build: TableBuild, checker: Attempt | None, target: Target, kept: list[str]
    ) -> Built:
        with target.staging("stage", self._state_schema) as stage:
            stats = self._stage(build, stage, create_clauses(self._engine, build.action), target)
            if checker:
                checker.check(stage)
            target.publish(stage, kept)
        return Built(metadata=stats, detail={"whole": True}, hooks_follow=bool(build.after))

    def _add_staged_rows(self, build: TableBuild, attempt: Attempt, target: Target, *, checks: bool) -> Built:
        """The query runs once. With `checks`, its rows first go into a clone, which is checked."""
        engine = self._engine
        with ExitStack() as staging:
            purpose = f"rows_{fingerprint(build.window)}" if build.window else "rows"
            rows = staging.enter_context(target.staging(purpose, self._state_schema))
            stats = [self._stage(build, rows, "", target)]
            if build.window:  # windows are written in turn, so a clone has all that came before
                attempt.before_merging(engine.render(rows))
            old = engine.columns(build.relation)
            change = SchemaChange({}, [], list(old))
            if build.follows_schema:
                change = schema_change(build, old, engine.columns(rows))

            def add_to(table: Relation, surround: AbstractContextManager[None]) -> None:
                with self._new_columns(table, change), surround:
                    added = self._add_rows(build, target, table, engine.render(rows), change.written)
                    stats.append(engine.execute(script_of(*added)))

            if checks:
                clone = staging.enter_context(target.staging("stage", self._state_schema))
                target.clone_to(clone)
                add_to(clone, nullcontext())
                attempt.check(clone)
            else:
                attempt.before_append()
            add_to(build.relation, engine.builds.writing())
        return Built(from_scratch=False, metadata=total_cost(stats), hooks_follow=bool(build.after))

    def _stage(self, build: TableBuild, stage: Relation, clauses: str, target: Target) -> Stats:
        create = f"CREATE TABLE {self._engine.render(stage)} {clauses}AS\n{self._resolved(build.query)}"
        stats = self._engine.execute(script_of(self._resolved(build.before), create))
        target.expire_soon(stage)
        return stats

    @property
    def _state_schema(self) -> str:
        return self._names.state_schema(self._engine.name)

    @contextmanager
    def _new_columns(self, relation: Relation, change: SchemaChange) -> Iterator[None]:
        """Adds columns before the block. Drops them after it, so that a query that fails loses nothing."""
        alter = f"ALTER TABLE {self._engine.render(relation)} "
        added = (f"ADD COLUMN IF NOT EXISTS {quoted(name)} {kind}" for name, kind in change.added.items())
        if change.added:
            self._engine.execute(alter + ", ".join(added))
        yield
        if change.dropped:
            self._engine.execute(
                alter + ", ".join(f"DROP COLUMN IF EXISTS {quoted(n)}" for n in change.dropped)
            )

    def _keeps_itself_fresh(self, build: TableBuild, attempt: Attempt) -> bool:
        """BigQuery maintains a materialized view as rows change. Making it again is billed in full."""
        recorded = attempt.detail.get("made_on")
        return bool(
            recorded
            and not (attempt.full_refresh or attempt.code_changed or writes(build.before))
            and recorded == self._inputs_version(build)
            and self._engine.estimate_bytes(f"SELECT * FROM {self._engine.render(build.relation)}")
            is not None
        )

    def _inputs_version(self, build: TableBuild) -> str | None:
        """A token that changes when a materialized view, or a table under it, is replaced or altered.

        It is None if BigQuery does not keep the view's rows current.
        """
        with self._engine.api.errors():
            try:
                view, *tables = self._engine.catalog.find_all(
                    [build.relation, *self._resolver.tables_in(build.query)]
                )
            except Forbidden:
                return None
        found = [table for table in tables if table]
        if not view or view.to_api_repr().get("maxStaleness") or {t.table_type for t in found} != {"TABLE"}:
            return None
        return fingerprint(
            [(str(t.created), [(f.name, f.field_type) for f in t.schema]) for t in (view, *found)]
        )

    def _replace(self, build: TableBuild, attempt: Attempt) -> list[str]:
        engine, kind = self._engine, _KINDS.get(build.action.kind, build.action.kind)
        target, keyword = engine.render(build.relation), _keyword(kind)
        definition = f"{create_clauses(engine, build.action)}AS\n{self._resolved(build.query)}"
        if not build.existing or self._fits(build):
            return [f"CREATE OR REPLACE {keyword} {target} {definition}"]
        # Build the new one aside, then swap.
        # The name is this job's own: a crashed run's job may still be running, and needs its staging table.
        stage = engine.render(build.stage._replace(name=f"{build.stage.name}_{fingerprint(attempt.job_key)}"))
        trial = f"CREATE OR REPLACE {keyword} {stage} {definition}"
        drop_old = f"DROP {_keyword(build.existing)} IF EXISTS {target}"
        if kind == "table":
            return [trial, drop_old, f"ALTER TABLE {stage} RENAME TO {quoted(build.relation.name)}"]
        return [trial, f"DROP {keyword} {stage}", drop_old, f"CREATE {keyword} {target} {definition}"]

    def _schema_change(self, build: TableBuild) -> SchemaChange:
        engine = self._engine
        old = engine.columns(build.relation)
        if not build.follows_schema:
            return SchemaChange({}, [], list(old))

        def prepares_another_table(write: Write) -> bool:
            return write.repeatable and write.target[-1:] != (build.relation.name,)

        # The query may use the pre-operations' variables, but their writes must happen once.
        setup = without_writes(build.before, keep=prepares_another_table)
        empty = f"SELECT * FROM (\n{self._resolved(build.query)}) AS insertions LIMIT 0"
        engine.drop(build.stage)
        try:
            engine.execute(
                script_of(self._resolved(setup), f"CREATE TABLE {engine.render(build.stage)} AS {empty}")
            )
            return schema_change(build, old, engine.columns(build.stage))
        finally:
            engine.drop(build.stage)

    def _add_rows(
        self, build: TableBuild, real: Target, table: Relation, source: str, columns: list[str]
    ) -> list[str]:
        """`table` is the real one, or its clone."""
        target = self._engine.render(table)
        if build.window and real.old:
            old = build.aliases[0]
            merged = merge(build, target, source, columns, with_literal_bounds(build, build.filters))
            gone = f"{build.in_window(old)} AND {table_facts.partition_filter(real.old, f'{old}.')}"
            return [f"{merged}\nWHEN NOT MATCHED BY SOURCE AND {gone} THEN DELETE"]
        if not build.overwrites_partitions:
            return [upsert(build, target, source, columns)]
        partition, listed = build.action.bigquery["partitionBy"], ", ".join(map(quoted, columns))

        def overwrite(replaced: str) -> str:
            return (
                f"MERGE INTO {target} AS {build.aliases[0]} "
                f"USING pipelines_new_rows AS {build.aliases[1]} ON FALSE\n"
                f"WHEN NOT MATCHED BY SOURCE AND {replaced}{build.filters} THEN DELETE\n"
                f"WHEN NOT MATCHED THEN INSERT ({listed}) VALUES ({listed})"
            )

        # BigQuery prunes partitions by a variable, and not by a subquery.
        among_new = f"{partition} IN UNNEST(pipelines_partitions)"
        return [
            f"CREATE TEMP TABLE pipelines_new_rows AS SELECT * FROM {source} AS new_rows",
            "BEGIN\nDECLARE pipelines_partitions DEFAULT "
            f"ARRAY(SELECT DISTINCT {partition} FROM pipelines_new_rows WHERE {partition} IS NOT NULL)",
            f"IF EXISTS(SELECT 1 FROM pipelines_new_rows WHERE {partition} IS NULL) THEN\n"
            + overwrite(f"({among_new} OR {partition} IS NULL)"),
            f"ELSE\n{overwrite(among_new)}",
            "END IF",
            "END",
            "DROP TABLE pipelines_new_rows",
        ]

    def run_operation(
        self, action: Action, output: Relation | None, scripts: Sequence[str], attempt: Attempt
    ) -> Built:
        totals: Stats = {}
        for index, script in enumerate(scripts):
            stats = self._engine.execute(self._resolved(script), job_key=f"{attempt.job_key}:{index}")
            for name, value in stats.items():
                totals[name] = value if isinstance(value, str) else value + int(totals.get(name, 0))
        if output:
            apply_metadata(self._engine, action, output)
        return Built(metadata=totals)

    def rows(self, query: str, setup: str = "", limit: int | None = None) -> list[Row]:
        query = query if limit is None else f"SELECT * FROM (\n{query}) AS found LIMIT {limit}"
        return self._engine.query(self._resolved(setup + query))

    def count(self, query: str) -> int:
        return self.rows(f"SELECT COUNT(*) AS n FROM (\n{query}) AS found")[0]["n"]

    def estimate_bytes(self, script: str) -> int | None:
        return self._engine.estimate_bytes(self._resolved(script))


def _changes_own_data(build: TableBuild) -> bool:
    """Whether the operations change the table's rows or columns. Its checks must then see the result."""
    return any(
        write.target[-1:] == (build.relation.name,) and _CHANGES_DATA.match(script, write.start, write.end)
        for script in (build.before, build.after)
        for write in writes(script)
    )


def _can_be_split(build: TableBuild) -> bool:
    """Whether what follows the query uses no variable, temporary object or block of the pre-operations."""
    later = {word.upper() for word in re.findall(r"\w+", build.after + build.filters)}
    if build.window:  # its bounds are constants, so they can be declared again
        later -= {"WINDOW_START", "WINDOW_END"}
    for statement in statements(build.before):
        words = [token.word for token in statement]
        if words[0] == "DECLARE":
            names = re.match(r"\w+\s+(`?\w+`?(\s*,\s*`?\w+`?)*)", build.before[statement[0].start :])
            if not names or later & set(re.findall(r"\w+", names[1].upper())):
                return False
        elif words[0] == "CREATE" and {"TEMP", "TEMPORARY"} & set(words[:4]):
            name = target_of(statement)
            if not name or name.parts[-1].upper() in later:
                return False
    return not later & {"COMMIT", "ROLLBACK", "END"} or not re.search(
        r"\bBEGIN\b", build.before, re.IGNORECASE
    )


def _keyword(kind: str) -> str:
    return kind.replace("_", " ").upper()
