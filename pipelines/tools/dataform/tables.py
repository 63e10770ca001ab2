"""Dataform's rules for writing a table, as BigQuery SQL that serves every engine."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from pipelines.core.errors import PipelinesError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.sql.scripts import script_of, split_query
from pipelines.sql.tokens import tokenize
from pipelines.tools.dataform.actions import Action


@dataclass(frozen=True)
class TableBuild:
    """One build of a table or view, in its incremental or its full form."""

    action: Action
    relation: Relation
    existing: str | None  # the kind of what is there now
    incremental: bool
    before: str  # the pre-operations, as one script
    query: str
    after: str  # the post-operations
    window: tuple[str, str, str] | None = (
        None  # SQL for the time column and bounds of the rows that it replaces
    )

    @classmethod
    def plan(cls, action: Action, relation: Relation, existing: str | None, full_refresh: bool) -> Self:
        spec = action.spec
        keep = not full_refresh or bool(spec.get("protected"))
        incremental = action.kind == "incremental" and existing == "table" and keep
        query, trailing = split_query((incremental and spec.get("incrementalQuery")) or spec.get("query", ""))
        if incremental and spec.get("where", "").strip():
            query = f"SELECT * FROM (\n{query}) AS subquery WHERE {spec['where']}\n"
        before, after = ("incrementalPreOps", "incrementalPostOps") if incremental else ("preOps", "postOps")
        return cls(
            action,
            relation,
            existing,
            incremental,
            script_of(*spec.get(before, ())),
            query,
            script_of(trailing, *spec.get(after, ())),
        )

    def in_window(self, alias: str) -> str:
        assert self.window
        column, start, end = self.window
        return f"{alias}.{column} >= {start} AND {alias}.{column} < {end}"

    @property
    def stored_as(self) -> str:
        """What it becomes on an engine that has only tables and plain views."""
        return "table" if self.action.kind in ("table", "incremental") else "view"

    @property
    def stage(self) -> Relation:
        """The staging table for new rows. Its name is fixed, so a build replaces one that a crash left."""
        name = fingerprint(self.relation.name, *(self.window or ()))  # windows may be built side by side
        return self.relation._replace(name=f"pipelines_stage_{name}")

    @property
    def follows_schema(self) -> bool:
        return self.action.spec.get("onSchemaChange", "IGNORE") != "IGNORE"

    @property
    def overwrites_partitions(self) -> bool:
        return self.action.spec.get("incrementalStrategy") == "INSERT_OVERWRITE"

    @property
    def aliases(self) -> tuple[str, str]:
        """What a merge calls the table and the new rows. Filters written for older Dataform say T and S."""
        options = self.action.bigquery
        text = "\n".join(
            [options.get("updatePartitionFilter", ""), *options.get("incrementalPredicates", ())]
        )
        used = {token.parts[0].upper() for token in tokenize(text) if token.is_name and token.parts[1:]}
        old, new = ("T", "S"), ("DATAFORM_DEST", "DATAFORM_SOURCE")
        return old if used.intersection(old) and used.isdisjoint(new) else new

    @property
    def filters(self) -> str:
        """Further conditions on the rows that a merge or an overwrite may touch."""
        options = self.action.bigquery
        partitions = options.get("updatePartitionFilter")
        conditions = [f"{self.aliases[0]}.{partitions}"] if partitions else []
        conditions += filter(str.strip, options.get("incrementalPredicates", ()))
        return "".join(f" AND ({condition}\n)" for condition in conditions)


@dataclass(frozen=True)
class SchemaChange:
    """How an incremental table's columns change to follow its query."""

    added: Mapping[str, str]  # with their types
    dropped: list[str]
    written: list[str]  # the columns that new rows fill


def schema_change(build: TableBuild, old: Mapping[str, str], new: Mapping[str, str]) -> SchemaChange:
    """Applies `onSchemaChange` to the table's columns and the query's. BigQuery ignores their case."""
    policy = build.action.spec.get("onSchemaChange", "IGNORE")
    added = {name: new[name] for name in _lacking(new, old)}
    dropped = _lacking(old, new)
    remedy = "Change onSchemaChange, or rebuild the table with --full-refresh."
    if policy == "FAIL" and (added or dropped):
        raise PipelinesError(
            f"onSchemaChange is FAIL, and the query's columns differ from the table's. "
            f"Added: {', '.join(added) or 'none'}. Removed: {', '.join(dropped) or 'none'}. {remedy}"
        )
    if dropped and policy != "SYNCHRONIZE":
        raise PipelinesError(
            f"The query no longer gives {', '.join(dropped)}, and onSchemaChange {policy} removes no column. "
            + remedy
        )
    if lost := _lacking((key.partition(".")[0] for key in build.action.unique_key), new):
        raise PipelinesError(
            f"The query lacks {', '.join(lost)}, of its uniqueKey. Select it, or change the key."
        )
    added = {} if policy == "IGNORE" else added
    return SchemaChange(added, dropped, [name for name in (*old, *added) if name not in dropped])


def _lacking(names: Iterable[str], among: Iterable[str]) -> list[str]:
    known = {name.lower() for name in among}
    return [name for name in names if name.lower() not in known]


def quoted(name: str) -> str:
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


def append(target: str, source: str, columns: Collection[str]) -> str:
    listed = ", ".join(map(quoted, columns))
    return f"INSERT INTO {target} ({listed}) SELECT {listed} FROM {source} AS DATAFORM_SOURCE"


def upsert(build: TableBuild, target: str, source: str, columns: Collection[str]) -> str:
    """Merges the source's rows by the table's unique key, or appends them if it has none."""
    if not build.action.unique_key:
        return append(target, source, columns)
    return merge(build, target, source, columns, build.filters)


def merge(build: TableBuild, target: str, source: str, columns: Collection[str], filters: str) -> str:
    """With no unique key, no row matches."""
    names, (old, new) = list(map(quoted, columns)), build.aliases
    same_key = " AND ".join(f"{old}.{key} = {new}.{key}" for key in map(_path, build.action.unique_key))
    update = f"WHEN MATCHED THEN UPDATE SET {', '.join(f'{name} = {new}.{name}' for name in names)}\n"
    matching = f"ON {same_key}{filters}\n{update}" if same_key else "ON FALSE\n"
    return (
        f"MERGE INTO {target} AS {old} USING {source} AS {new}\n{matching}"
        f"WHEN NOT MATCHED THEN INSERT ({', '.join(names)}) "
        f"VALUES ({', '.join(f'{new}.{name}' for name in names)})"
    )


def _path(key: str) -> str:
    """A key may be a field of a struct."""
    return ".".join(map(quoted, key.split(".")))
