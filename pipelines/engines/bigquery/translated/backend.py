"""Builds a dbt-bigquery project on DuckDB, each model in one transaction with its checks and its record."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pipelines.core.builder import Attempt, Built
from pipelines.core.engine import Row
from pipelines.core.graph import Node, Refresh
from pipelines.engines.bigquery.dbt import as_merge
from pipelines.engines.bigquery.translated.dbt_internals import OVERRIDES
from pipelines.tools.dbt.backend import Kind
from pipelines.tools.dbt.transactional import TransactionalBackend

_TRANSLATED = "translated"


class TranslatedDbt(TransactionalBackend):
    """A materialized view is built as a view, which always has the same rows."""

    adapter_overrides = OVERRIDES
    runs_hooks_outside = False  # dbt-bigquery never runs a hook that has `transaction: false`

    @classmethod
    def adjust_kind(cls, kind: Kind) -> Kind:
        return Kind("view", Refresh.LIVE) if kind.name == "materialized_view" else kind

    @classmethod
    def adjust_nodes(cls, nodes: list[Node]) -> list[Node]:
        """A translation spells out the columns that `*` stands for."""
        return [replace(n, fixes_columns=True, translated=True) if n.kind == "view" else n for n in nodes]

    def rows(self, sql: str) -> list[Row]:
        rows: list[Row] = self.session.runner.adapter.warehouse.run(sql, fetch=True).rows
        return rows

    @contextmanager
    def checking(self) -> Iterator[object]:
        with super().checking() as lent, self.session.runner.adapter.expiring_scratch():
            yield lent

    def cancel(self) -> None:
        """All statements run on the engine's own connections, which it stops itself."""

    def _run_model(self, node: Node, attempt: Attempt, config: Mapping[str, Any]) -> Built:
        # A window's rows are deleted just before dbt's MERGE, so there must be one.
        if attempt.batch and attempt.batch.replaces:
            config = {**config, **as_merge(self.session.config(node))}
            if node.in_batches:  # only this strategy has dbt filter a model's inputs
                config["incremental_strategy"] = "microbatch"
        built = super()._run_model(node, attempt, config)
        if not (built.from_scratch or attempt.detail.get(_TRANSLATED) or node.key in self.run.names.cloned):
            remedy = "drop it" if node.kind == "snapshot" else "build it with --full-refresh"
            self.run.log(f"{node.key} keeps earlier rows. If they were built without translation, {remedy}.")
        return replace(built, detail={**built.detail, _TRANSLATED: True})
