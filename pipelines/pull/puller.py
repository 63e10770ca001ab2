"""One pull. It only reads the other environment, and replaces only the tables that an earlier pull made."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import pyarrow as pa

from pipelines.core.cancellation import stop_if_cancelled
from pipelines.core.engine import Engine
from pipelines.core.errors import EngineError, UnreachableError, UsageError
from pipelines.core.graph import Relation, reachable, split_key
from pipelines.core.naming import Names, columns_named
from pipelines.googlesql.types import BIG_PRECISION, BIG_SCALES
from pipelines.pull.samples import Link, Sample, choose_rows
from pipelines.pull.sources import Join, counterparts, joins_in
from pipelines.tools.transfer.bulk import bulk_for
from pipelines.workspace import Workspace

# A comment goes with its table, so a table that someone made anew under the same name does not have it.
_MARK = "A sample that `pipelines pull` made, and may replace."
_SCALES = (18, 28, *BIG_SCALES)  # for a decimal of over 38 digits, in order of preference


class Copy(NamedTuple):
    """One local table, and the sample to put in it. A wildcard has one for each shard."""

    table: Relation
    sample: Sample


@dataclass
class Pulled:
    """By the source's key."""

    rows: dict[str, int] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


class Puller:
    """Copies from the engines of `there` to those of `here`."""

    def __init__(self, here: Workspace, there: Workspace, rows: int, log: Callable[[str], None]) -> None:
        self._here = here
        self._there = there
        self._rows = rows
        self._log = log
        self._local, self._remote = Names(here.config, here.graph), Names(there.config, there.graph)
        self._counterparts = counterparts(here.graph, there.graph)
        self._result = Pulled()

    def pull(self, keys: Collection[str]) -> Pulled:
        joins = list(joins_in(self._here))
        chosen = sorted(reachable(keys, lambda key: self._joined(key, joins)))
        for key in chosen:
            self._refuse_unless_local(key)
        copies: dict[str, list[Copy]] = {}
        for place, key in enumerate(chosen, 1):
            self._log(f"[{place}/{len(chosen)}] Reading {key}")
            with self._failing_alone(key):
                copies[key] = list(self._read(key))
        samples = [copy.sample for each in copies.values() for copy in each]
        choose_rows(samples, [link for join in joins for link in self._links(join, copies)])
        for key, each in copies.items():
            with self._failing_alone(key):
                self._write(key, each)
        return self._result

    @contextmanager
    def _failing_alone(self, key: str) -> Iterator[None]:
        stop_if_cancelled()
        try:
            yield
        except UnreachableError:
            raise
        except EngineError as error:
            self._result.failed[key] = str(error)

    def _engine(self, key: str) -> Engine:
        return self._here.engine(split_key(key)[0])

    def _joined(self, key: str, joins: Collection[Join]) -> list[str]:
        """Its parents, and those of its children whose earlier samples would no longer join it."""
        children = (join.child for join in joins if join.parent == key)
        pulled = (c for c in children if any(self._is_ours(c, table) for table in self._local_tables(c)))
        return [*(join.parent for join in joins if join.child == key), *pulled]

    def _local_tables(self, key: str) -> list[Relation]:
        engine, table = self._engine(key), self._local.production(key)
        return engine.shards(table) or [table] * bool(engine.kind(table))

    def _is_ours(self, key: str, table: Relation) -> bool:
        return self._engine(key).comment(table) == _MARK

    def _refuse_unless_local(self, key: str) -> None:
        engine, other = self._engine(key), split_key(self._counterparts[key])[0]
        if engine.capabilities.shared:
            raise UsageError(
                f"{key} is on engine '{engine.name}', which is a server, and `pull` writes only to a local "
                "DuckDB file. Leave that source out with --exclude, or use another --env."
            )
        remote = self._there.engine(other)
        if getattr(remote.settings, "path", None) == engine.settings.path:
            raise UsageError(
                f"Engine '{engine.name}' is the same database in '{self._there.config.env}' as here, so "
                f"{key} cannot be pulled. Give it an [env.{self._there.config.env}.engines.{other}] table."
            )

    def _read(self, key: str) -> Iterator[Copy]:
        other, local = self._counterparts[key], self._local.production(key)
        if local.database:  # it may be a server, or production itself
            raise EngineError(
                f"It is in the attached database {local.database}, and `pull` writes only to the engine's "
                "own file. Leave it out with --exclude."
            )
        remote, table = self._there.engine(split_key(other)[0]), self._remote.production(other)
        for twin in self._counterparts if remote.capabilities.case_sensitive else ():
            if twin != key and twin.lower() == key.lower():
                raise EngineError(
                    f"Its name differs only in case from {twin}, and DuckDB would keep one table."
                )
        shards = remote.shards(table)
        if not (shards or remote.kind(table)):
            raise EngineError(f"{table} does not exist in '{self._there.config.env}'.")
        prefix, left = local.name.removesuffix("*"), self._rows
        names = {s: prefix + s.name[len(table.name) - 1 :] for s in shards} or {table: local.name}
        for each in self._local_tables(key):
            if each.name.lower() in map(str.lower, names.values()) and not self._is_ours(key, each):
                raise EngineError(f"{each} was not made by `pipelines pull`. To replace it, drop it first.")
        # The rows are shared among the shards. What one cannot supply passes to the newer ones.
        for place, (source, name) in enumerate(names.items()):
            stop_if_cancelled()
            if shards:
                self._log(f"  [{place + 1}/{len(names)}] {source.name}")
            sample = Sample(bulk_for(remote), source, left // (len(names) - place))
            sample.read(native=remote.settings.type == self._engine(key).settings.type)
            left -= sample.first.num_rows
            yield Copy(local._replace(name=name), sample)

    def _links(self, join: Join, copies: dict[str, list[Copy]]) -> Iterator[Link]:
        for (_, child), (_, parent) in product(copies.get(join.child, ()), copies.get(join.parent, ())):
            column = columns_named([join.column], child.rows.column_names)
            target = columns_named([join.field], parent.rows.column_names)
            if column and target and _is_key(child, *column) and _is_key(parent, *target):
                yield Link(child, column[0], parent, target[0])
            else:
                self._log(
                    f"The samples of {child.table} and {parent.table} may not join, as {join.column} or "
                    f"{join.field} is not a plain column of numbers, text or dates."
                )

    def _write(self, key: str, copies: Collection[Copy]) -> None:
        """All of a wildcard's shards change together, and those that are gone over there go too."""
        if failure := next(filter(None, (copy.sample.failure for copy in copies)), None):
            raise failure
        engine = self._engine(key)
        with engine.transaction():
            for table in self._local_tables(key):
                if self._is_ours(key, table):
                    engine.drop(table)
            for table, sample in copies:
                rows = _with_narrower_decimals(sample.rows)
                engine.create_schema(table.schema, table.database)
                bulk_for(engine).load(table, rows.schema, rows.to_batches())
                engine.execute(f"COMMENT ON TABLE {engine.render(table)} IS {engine.literal(_MARK)}")
        count = self._result.rows[key] = sum(copy.sample.rows.num_rows for copy in copies)
        self._log(f"Pulled {key}: {count:,} rows" + f" in {len(copies)} shards" * key.endswith("*"))


def _is_key(sample: Sample, column: str) -> bool:
    kind = sample.rows.schema.field(column).type
    return not (pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_interval(kind))


def _with_narrower_decimals(rows: pa.Table) -> pa.Table:
    """A decimal of over 38 digits gets the type that stands for a BIGNUMERIC, if the sample fits in it."""
    for place, column in enumerate(rows.schema):
        if "decimal256" in str(column.type):
            narrowed = _narrowed(column, rows[place].combine_chunks())
            rows = rows.set_column(place, narrowed, rows[place].cast(narrowed.type))
    return rows


def _narrowed(column: pa.Field, values: pa.Array) -> pa.Field:
    kind = column.type
    if pa.types.is_list(kind):
        return column.with_type(pa.list_(_narrowed(kind.value_field, values.flatten())))
    if pa.types.is_struct(kind):
        return column.with_type(pa.struct(map(_narrowed, kind, values.flatten())))
    for scale in _SCALES if pa.types.is_decimal256(kind) else ():
        with suppress(pa.ArrowInvalid):
            return column.with_type(values.cast(pa.decimal128(BIG_PRECISION, scale)).type)
    return column
