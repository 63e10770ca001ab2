"""Puts a staged version of a table in its place, and keeps what other people have put on the table.

Google documents what each way of overwriting a table destroys:

- CREATE OR REPLACE, and a query or copy with WRITE_TRUNCATE, drop its row access policies and its schema,
  and so the columns' descriptions and policy tags. A copy brings its source's schema.
- WRITE_TRUNCATE_DATA keeps the schema, but cannot change it.
- DML keeps everything.
- Dropping the table, which a new layout needs, also loses its grants.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from google.api_core.exceptions import BadRequest, Forbidden
from google.cloud import bigquery

from pipelines.core.builder import Attempt
from pipelines.core.errors import EngineError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.engines.bigquery import table_facts as facts
from pipelines.engines.bigquery.engine import BigQueryEngine

WHOLE_LAYOUT = (facts.PARTITIONING, facts.CLUSTERING)
ROW_POLICY = re.compile(r"\bROW\s+ACCESS\s+POLIC", re.IGNORECASE)
STAGED_LIFETIME = timedelta(days=1)


class Target:
    """A table that is about to be rebuilt. `old` is what has its name now."""

    def __init__(self, engine: BigQueryEngine, relation: Relation, *, own_policies: bool = False) -> None:
        """With `own_policies`, the build creates its row access policies again, so they are not kept."""
        self._engine = engine
        self._api = engine.api
        self._catalog = engine.catalog
        self._own_policies = own_policies
        self._given_expiry: set[Relation] = set()
        self.relation = relation
        with self._api.errors():
            self.old = self._catalog.find(relation)

    # What is there

    @property
    def is_table(self) -> bool:
        return bool(self.old and self.old.table_type == "TABLE")

    @property
    def can_be_staged(self) -> bool:
        """Iceberg tables cannot be copied or cloned."""
        return bool(self.old and not self.old.to_api_repr().get("biglakeConfiguration"))

    @property
    def is_protected(self) -> bool:
        """Whether replacing it in the usual way would show data to people who may not see it."""
        return bool(self.old and self.is_table) and (self._has_policy_tags or self._has_row_policies)

    @property
    def _has_policy_tags(self) -> bool:
        return bool(self.old and facts.has_policy_tags(facts.fields(self.old)))

    @cached_property
    def _has_row_policies(self) -> bool:
        if self._own_policies or not (self.old and self.is_table):
            return False
        with self._api.errors():
            with suppress(Forbidden):  # only an owner may list them
                request = {"method": "GET", "path": f"{self.old.path}/rowAccessPolicies"}
                return bool(self._api.call(self._api.client._call_api, **request).get("rowAccessPolicies"))
            partitions = self.old.time_partitioning or self.old.range_partitioning
            where = (
                f"{self._engine.quote(partitions.field or '_PARTITIONTIME')} IS NULL"
                if partitions
                else "TRUE"
            )
            with suppress(Forbidden, BadRequest):
                plan = self._engine.dry_run(
                    f"SELECT 1 FROM {self._engine.render(self.relation)} WHERE {where}"
                )
                statistics = plan._properties.get("statistics", {}).get("rowLevelSecurityStatistics", {})
                return bool(statistics.get("rowLevelSecurityApplied"))
        return True  # DML is safe either way

    def outside_layout(self, declared: Collection[str], attempt: Attempt) -> list[str]:
        """The parts of the layout that neither this version of the model nor the last asked for."""
        before = attempt.detail.get("layout", WHOLE_LAYOUT if attempt.code_changed else ())
        parts = [part for part in WHOLE_LAYOUT if part not in (*declared, *before)]
        return [part for part in parts if self.old and self.is_table and facts.layout(self.old, [part])]

    # Staging

    @contextmanager
    def staging(self, purpose: str, state_schema: str) -> Iterator[Relation]:
        """A free name for a staging table, which is dropped afterwards.

        It is beside the table, to get the dataset's defaults. The dataset's readers could then see rows
        that policies hide from them, so a protected table is staged in the state dataset.
        """
        name = f"pipelines_{purpose}_{fingerprint(self.relation)}"
        stage = Relation(state_schema, name) if self.is_protected else self.relation._replace(name=name)
        self._engine.drop(stage)  # a killed run may have left one
        try:
            yield stage
        finally:
            with suppress(EngineError):  # it expires
                self._engine.drop(stage)

    def expire_soon(self, stage: Relation) -> None:
        """Call this once the staging table exists, in case the run is killed. `publish` undoes it."""
        with self._api.errors():
            if not (table := self._catalog.get(stage)).expires:
                self._catalog.set_expiry(table, datetime.now(UTC) + STAGED_LIFETIME)
                self._given_expiry.add(stage)

    def clone_to(self, stage: Relation) -> None:
        """A clone shares the table's storage, so only what is then changed in it is billed."""
        assert self.old
        self._engine.copy(self.old, stage, operation_type="CLONE", write_disposition="WRITE_EMPTY")
        self.expire_soon(stage)

    # Publishing

    def publish(self, stage: Relation, keep_layout: Collection[str], *, keep_expiry: bool = False) -> None:
        """Makes the table what `stage` is. `keep_layout` names the parts of its own layout that stay."""
        with self._api.errors():
            new, old = self._catalog.get(stage), self.old
            if stage in self._given_expiry:  # before the copy, which may pass it on
                self._update(new, {"expirationTime": None})
                new.expires = None
            layout = self._layout_for(new, keep_layout)
            fits = bool(old and self.is_table and layout == facts.layout(old))
            needs_query = layout != facts.layout(new) or (
                self._has_policy_tags and not facts.is_by_ingestion_time(new)
            )
            if self._has_row_policies:
                self._merge_whole(stage, new, fits)
            elif old and fits and needs_query and facts.columns(old) == facts.columns(new):
                self._allow_scans(new)
                self.overwrite(stage, [field.name for field in new.schema])
            elif layout != facts.layout(new):
                self._allow_scans(new)
                with self._laid_out(stage, layout) as table:
                    self._copy_into_place(table, fits)
            else:
                self._copy_into_place(new, fits)
            self._take_options(new, keep_layout, old.expires if old and keep_expiry else new.expires)

    def overwrite(self, source: Relation, names: Sequence[str]) -> None:
        """Replaces the rows in one job, and nothing else. The table must have these columns."""
        engine, listed = self._engine, ", ".join(map(self._engine.quote, names))
        rows = f"SELECT {listed} FROM {engine.render(source)}"
        with engine.builds.writing():
            if self._has_row_policies:
                self._merge(rows, listed, listed)
            else:
                destination = self._catalog.reference(self.relation)
                engine.run_job(rows, destination=destination, write_disposition="WRITE_TRUNCATE_DATA")

    def restore_descriptions(self) -> None:
        """Call this after a CREATE OR REPLACE, which drops them."""
        if not self.old or not (self.old.description or facts.has_descriptions(facts.fields(self.old))):
            return
        with self._api.errors():
            if table := self._catalog.find(self.relation):
                schema = facts.with_notes_of(facts.fields(table), facts.fields(self.old), ["description"])
                description = table.description or self.old.description
                self._update(table, {"description": description, "schema": {"fields": schema}})

    def _layout_for(self, new: bigquery.Table, keep: Collection[str]) -> facts.Resource:
        layout, names = facts.layout(new), {field.name.lower() for field in new.schema}
        for part in keep:
            if self.old and facts.layout_columns(kept := facts.layout(self.old, [part])) <= names:
                layout |= kept
        return layout

    def _merge_whole(self, stage: Relation, new: bigquery.Table, fits: bool) -> None:
        assert self.old
        was, now = dict(facts.columns(self.old)), dict(facts.columns(new))
        if not (fits and was.items() <= now.items()):
            raise EngineError(
                f"{self.relation} has row access policies, which BigQuery drops when a rebuild removes or "
                "retypes a column or changes the layout, so nothing was written. Make that change with ALTER "
                "TABLE, or drop the policies and create them again afterwards."
            )
        added = [field for field in facts.fields(new) if field["name"] not in was]
        self._update(self.old, {"schema": {"fields": [*facts.fields(self.old), *added]}})
        self._allow_scans(new)
        names = selected = values = ", ".join(map(self._engine.quote, now))
        if facts.is_by_ingestion_time(new):
            names, values = f"_PARTITIONTIME, {names}", f"pipelines_time, {values}"
            selected = f"_PARTITIONTIME AS pipelines_time, {selected}"
        with self._engine.builds.writing():
            self._merge(f"SELECT {selected} FROM {self._engine.render(stage)}", names, values)

    def _merge(self, rows: str, names: str, values: str) -> None:
        self._engine.execute(
            f"MERGE {self._engine.render(self.relation)} AS t USING ({rows}) AS s ON FALSE "
            f"WHEN NOT MATCHED BY SOURCE THEN DELETE WHEN NOT MATCHED THEN INSERT ({names}) VALUES ({values})"
        )

    def _allow_scans(self, staged: bigquery.Table) -> None:
        if staged.require_partition_filter:
            self._update(staged, {"requirePartitionFilter": False})

    @contextmanager
    def _laid_out(self, stage: Relation, layout: facts.Resource) -> Iterator[bigquery.Table]:
        """The same rows in a table with this layout."""
        other = stage._replace(name=f"{stage.name}_laid_out")
        config = bigquery.QueryJobConfig.from_api_repr({"query": layout})
        self._engine.drop(other)
        try:
            self._engine.run_job(
                f"SELECT * FROM {self._engine.render(stage)}",
                destination=self._catalog.reference(other),
                **{
                    name: value
                    for name in ("time_partitioning", "range_partitioning", "clustering_fields")
                    if (value := getattr(config, name))
                },
            )
            yield self._catalog.get(other)
        finally:
            with suppress(EngineError):
                self._engine.drop(other)

    def _copy_into_place(self, new: bigquery.Table, fits: bool) -> None:
        client, grants = self._api.client, None
        if self.old:  # before the copy, so that no column is ever without its policy tag
            schema = facts.with_notes_of(facts.fields(new), facts.fields(self.old))
            self._update(new, {"schema": {"fields": schema}})
        if self.old and not fits:
            if (grants := self._api.call(client.get_iam_policy, self.old)).bindings:
                grants.etag = None
                self._api.call(client.set_iam_policy, new, grants)  # fails before the drop, if we may not
            self._catalog.delete(self.relation)
        with self._engine.builds.writing():
            self._engine.copy(new, self.relation, write_disposition="WRITE_TRUNCATE")
        if grants is not None and grants.bindings:
            self._api.call(client.set_iam_policy, self._catalog.reference(self.relation), grants)

    def _take_options(self, new: bigquery.Table, kept: Collection[str], expires: datetime | None) -> None:
        """Gives the table the staged one's options, which an overwrite may not bring."""
        table = self._catalog.get(self.relation)
        was, now = self.old.to_api_repr() if self.old else {}, new.to_api_repr()
        wanted = {name: now.get(name) or was.get(name) for name in ("description", "friendlyName")}
        for name in ("labels", "resourceTags"):
            wanted[name] = {**was.get(name, {}), **now.get(name, {})}
        options = was if facts.PARTITIONING in kept else now
        if table.time_partitioning or table.range_partitioning:
            wanted["requirePartitionFilter"] = options.get("requirePartitionFilter", False)
        if by_time := table.time_partitioning:
            lifetime = options.get("timePartitioning", {}).get("expirationMs")
            if lifetime != by_time.to_api_repr().get("expirationMs"):
                wanted["timePartitioning"] = {**by_time.to_api_repr(), "expirationMs": lifetime}
        self._update(table, wanted)
        self._catalog.set_expiry(table, expires)

    def _update(self, table: bigquery.Table, wanted: facts.Resource) -> None:
        """Sends only what differs, as a table takes 5 updates in 10 seconds."""
        has: dict[str, Any] = {**table.to_api_repr(), "schema": {"fields": facts.fields(table)}}
        if changes := {
            name: value for name, value in wanted.items() if (value or None) != (has.get(name) or None)
        }:
            self._api.call(self._api.client._call_api, method="PATCH", path=table.path, data=changes)
