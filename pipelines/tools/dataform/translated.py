"""Runs SQLX on an engine whose dialect is not BigQuery's, by translating it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from pipelines.core.builder import Attempt, Built
from pipelines.core.engine import Engine, Row, Stats
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.googlesql import Script
from pipelines.sql.effects import without_writes, writes
from pipelines.sql.guard import Guard
from pipelines.sql.tokens import tokenize
from pipelines.tools.dataform.actions import Action, relation_of
from pipelines.tools.dataform.backend import Backend
from pipelines.tools.dataform.tables import TableBuild, append, schema_change, upsert
from pipelines.tools.draft import Draft, new_draft

# What the statements that we write call the table being built, and its staging table.
_TARGET, _STAGE = Relation("pipelines_own", "target"), Relation("pipelines_own", "stage")
_DROPS = (["DROP", "TABLE"], ["DROP", "VIEW"])


class _Watched:
    """An engine whose statements are watched for what their text does not show, such as a write to a view."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def __getattr__(self, name: str) -> Any:
        return getattr(self._guard.engine, name)

    def execute(self, sql: str) -> Stats:
        return self._send(sql, self._guard.engine.execute)

    def query(self, sql: str) -> list[Row]:
        return self._send(sql, self._guard.engine.query)

    def _send(self, sql: str, run: Callable[[str], Any]) -> Any:
        with self._guard.engine.session() as connection:
            return self._guard.send(sql, connection, run)


class TranslatedBackend(Backend[Engine]):
    """The default backend. Each build, with its pre- and post-operations, is one transaction."""

    @cached_property
    def _watched(self) -> Any:
        """The engine, for running the project's own SQL."""
        return _Watched(Guard(self._engine, self._names)) if self._names.schemas else self._engine

    def _script(self, draft: Draft | None = None, stage: Relation | None = None) -> Script:
        def resolve(written: Relation) -> Relation:
            found = self._resolver.resolve(written)
            if draft and (written == _TARGET or found == draft.table):
                return draft.location
            return stage if stage and written == _STAGE else found

        actions = self._actions
        return Script(self._watched, actions.translator, Relation, resolve, actions.function_definition)

    def write(self, build: TableBuild, attempt: Attempt) -> Built:
        draft = new_draft(self._engine, self._names, build.action.key, attempt)
        with self._script(draft, build.stage) as script, self._engine.transaction():
            if build.before:
                if not build.window or writes(build.before):  # windows that only declare may overlap
                    attempt.before_statement(tokenize(build.before))
                script.run(self._prepared(build, draft))
            attempt.before_reading()
            built = (self._add_rows if build.incremental else self._replace)(build, script, draft)
            if build.after:
                attempt.before_statement(tokens := tokenize(build.after))
                draft.before_running(tokens)
                script.run(build.after)
            described = fingerprint(build.action.spec.get("actionDescriptor"))
            if built.from_scratch or attempt.code_changed or described != attempt.detail.get("described"):
                draft.note_comments(self._describe(build.action, draft.location, build.stored_as.upper()))
            changed = built.changed or bool(writes(build.before + build.after))
            return draft.publish(replace(built, changed=changed, detail={"described": described}))

    def _prepared(self, build: TableBuild, draft: Draft) -> str:
        """The pre-operations, made so that dropping or truncating the table does not take it from readers."""
        named = (write for write in writes(build.before) if len(write.target) in (2, 3) and all(write.target))
        own = [write for write in named if self._resolver.resolve(relation_of(write.target)) == draft.table]
        verbs = [[token.word for token in tokenize(build.before[w.start : w.end])[:2]] for w in own]
        is_truncated = ["TRUNCATE", "TABLE"] in verbs
        if build.incremental and is_truncated:
            draft.before_truncating()
        elif not build.incremental and len(own) == 1 and (is_truncated or verbs[0] in _DROPS):
            return without_writes(build.before, lambda write: write not in own)  # the build replaces it
        return build.before

    def _replace(self, build: TableBuild, script: Script, draft: Draft) -> Built:
        engine, query = self._engine, script.select(build.query, view=build.stored_as == "view")
        # A pre-operation may have made it, or dropped it.
        existing = engine.kind(build.relation) if writes(build.before) else build.existing
        if (existing, build.stored_as) == ("table", "view"):
            # Creating a view does not run its query, so try the query before the table's rows are lost.
            engine.query(f"SELECT * FROM ({query}) AS trial LIMIT 1")
        if existing:
            draft.before_replacing()
        in_place = existing and not draft.staged
        if in_place and existing != build.stored_as:
            engine.drop(build.relation)
        what = f"{'OR REPLACE ' if in_place else ''}{build.stored_as.upper()}"
        self._watched.execute(f"CREATE {what} {engine.render(draft.location)} AS {query}")
        return Built()

    def _add_rows(self, build: TableBuild, script: Script, draft: Draft) -> Built:
        engine, stage = self._engine, self._engine.render(build.stage)
        count = self._watched.execute(f"CREATE TABLE {stage} AS {script.select(build.query)}")[
            "rows_affected"
        ]
        if build.window:  # windows are written in turn
            draft.attempt.before_merging(stage)
        change = schema_change(build, engine.columns(draft.location), engine.columns(build.stage))
        if change.added or change.dropped:
            draft.before_altering()
        table = engine.render(draft.location)
        for name, column_type in change.added.items():
            engine.execute(f"ALTER TABLE {table} ADD COLUMN {engine.quote(name)} {column_type}")
        for name in change.dropped:
            engine.execute(f"ALTER TABLE {table} DROP COLUMN {engine.quote(name)}")
        draft.after_altering()
        if build.window:
            script.run(f"DELETE FROM {_TARGET} AS old WHERE {build.in_window('old')}")
        if count:
            if not (change.added or change.dropped or build.overwrites_partitions):
                draft.attempt.before_merging(stage)
            script.run(_merge_statements(build, change.written))
        engine.execute(f"DROP TABLE {stage}")
        changed = bool(count or change.added or change.dropped)
        return Built(changed, from_scratch=False, metadata={"rows_affected": count})

    def run_operation(
        self, action: Action, output: Relation | None, scripts: Sequence[str], attempt: Attempt
    ) -> Built:
        with self._engine.transaction():
            attempt.before_reading()
            for text in scripts:
                attempt.before_statement(tokenize(text))
                with self._script() as script:
                    script.run(text)
            if output and action.spec.get("actionDescriptor") and (kind := self._engine.kind(output)):
                self._describe(action, output, kind.replace("_", " ").upper())
            attempt.commit(Built())
        return Built()

    def _describe(self, action: Action, relation: Relation, kind: str) -> list[str]:
        """Stores descriptions as comments, and returns the columns that got one, with "" for the table."""
        engine, table = self._engine, self._engine.render(relation)
        comments = {"": action.description}
        if action.columns:
            spelling = {name.lower(): name for name in engine.columns(relation)}
            for path, column in action.columns.items():
                if name := spelling.get(path.lower()):
                    comments[name] = column.get("description", "")
        subjects = {
            name: f"COLUMN {table}.{engine.quote(name)}" if name else f"{kind} {table}"
            for name, text in comments.items()
            if text
        }
        if script := [
            f"COMMENT ON {what} IS {engine.literal(comments[name])}" for name, what in subjects.items()
        ]:
            engine.execute("; ".join(script))
        return list(subjects)

    def rows(self, query: str, setup: str = "", limit: int | None = None) -> list[Row]:
        with self._script() as script:
            if setup:
                script.run(setup)
            if limit is None:
                return script.query(query)
            return self._engine.query(f"SELECT * FROM ({script.select(query)}) AS found LIMIT {limit}")

    def count(self, query: str) -> int:
        with self._script() as script:
            return self._watched.query(f"SELECT count(*) AS n FROM ({script.select(query)}) AS found")[0]["n"]


def _merge_statements(build: TableBuild, columns: list[str]) -> str:
    target, stage = str(_TARGET), str(_STAGE)
    if build.overwrites_partitions and not build.window:
        partition, (old, new) = build.action.bigquery["partitionBy"], build.aliases
        return (
            f"DELETE FROM {target} AS {old} "
            f"WHERE ({partition} IN (SELECT {partition} FROM {stage} AS {new}) OR {partition} IS NULL AND "
            f"EXISTS(SELECT 1 FROM {stage} AS {new} WHERE {partition} IS NULL)){build.filters};\n"
            + append(target, stage, columns)
        )
    return upsert(build, target, stage, columns)
