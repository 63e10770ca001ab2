"""Our use of dbt-bigquery's private APIs, for what it has no setting or command for."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import copy
from typing import TYPE_CHECKING, Any, NoReturn

from dbt.adapters.factory import FACTORY
from dbt.compilation import Compiler
from dbt.context.providers import generate_runtime_model_context
from dbt_common.exceptions import DbtBaseException, DbtRuntimeError

from pipelines.core.graph import Relation
from pipelines.tools.dbt.internals.guarding import Written, arguments, guard_method
from pipelines.tools.dbt.internals.invocation import AdapterOverrides
from pipelines.tools.dbt.internals.runner import NodeRunner, RunResult

if TYPE_CHECKING:
    from pipelines.engines.bigquery.engine import BigQueryEngine

_thread = threading.local()
_BUILT_IN = ("dbt", "dbt_bigquery")

# The adapter's methods that neither write nor start a job.
_FREE_METHODS = (
    "behavior",
    "check_schema_exists",
    "get_columns_in_relation",
    "get_relation",
    "list_relations_without_caching",
    "list_schemas",
    "parse_partition_by",
    "quote",
    "quote_as_configured",
)


def _table(database: str, schema: str, name: str) -> Written:
    return lambda given: [Relation(given[schema], given[name], given[database])]


def _granted_dataset(given: Mapping[str, Any]) -> list[Relation]:
    return [Relation(given["grant_target_dict"]["dataset"], "", given["grant_target_dict"]["project"])]


OVERRIDES = AdapterOverrides(
    api_writes={
        **dict.fromkeys(
            ("alter_table_add_columns", "alter_table_add_remove_columns", "update_columns"),
            arguments("relation"),
        ),
        "copy_table": arguments("destination"),
        "grant_access_to": _granted_dataset,
        "load_dataframe": _table("database", "schema", "table_name"),
        "sync_struct_columns": arguments("target_relation"),
        "update_table_description": _table("database", "schema", "identifier"),
        "upload_file": _table("database", "table_schema", "table_name"),
    }
)


def track_jobs(runner: NodeRunner, engine: "BigQueryEngine") -> None:
    """Gives the adapter's jobs the engine's labels and ids. The project's own labels win."""
    from pipelines.engines.bigquery.api import with_remedy  # it needs Google's client

    connections = runner.adapter.connections
    own = type(connections)

    def job_id() -> str:
        made = own.generate_job_id(connections)
        if prefix := engine.builds.next_prefix():
            made = connections.jobs_by_thread[connections.get_thread_identifier()][-1] = f"{prefix}_0"
        return made

    def execute(sql: str, *arguments: Any, **options: Any) -> Any:
        pattern, sql = getattr(_thread, "write", None), getattr(_thread, "rewrite", str)(sql)
        with engine.builds.writing() if pattern and pattern.search(sql) else nullcontext():
            try:
                return own.raw_execute(connections, sql, *arguments, **options)
            except DbtRuntimeError as error:
                error.msg = with_remedy(error.msg)
                raise

    connections.generate_job_id, connections.raw_execute = job_id, execute
    connections.get_labels_from_query_comment = lambda: {
        **engine.job_options()["labels"],
        **own.get_labels_from_query_comment(connections),
    }
    # The adapter's own method starts a job, and does not look where the data is.
    runner.adapter.create_schema = lambda relation: engine.create_schema(relation.schema, relation.database)
    guard_method(runner.adapter, "create_schema")


@contextmanager
def marking_the_write(runner: NodeRunner, unique_id: str) -> Iterator[None]:
    """Labels the job in which dbt's incremental materialization writes to this model's table."""
    table = re.escape(runner.nodes[unique_id].relation_name)
    _thread.write = re.compile(
        rf"merge into {table} as DBT_INTERNAL_DEST|create or replace table {table}\s.*\bas \(", re.DOTALL
    )
    try:
        yield
    finally:
        _thread.write = None


@contextmanager
def deleting_unmatched(table: str, condition: str) -> Iterator[None]:
    """Has dbt's MERGE into a table also delete the old rows that meet a condition."""
    named = re.escape(table)

    def rewrite(sql: str) -> str:
        if re.search(
            rf"\bmerge\s+(into\s+)?{named}\s+(as\s+)?DBT_INTERNAL_DEST\b.*\)[\s;]*\Z", sql, re.I | re.S
        ):
            return f"{sql.rstrip().rstrip(';')}\nwhen not matched by source and {condition} then delete"
        if re.search(rf"\b(merge|insert)\s+(into\s+)?{named}", sql, re.I):
            raise DbtRuntimeError(
                "A window's rows cannot be replaced, as the project's own macro writes this model's MERGE. "
                "End it with dbt's `values (...)`, and call the table DBT_INTERNAL_DEST."
            )
        return sql

    _thread.rewrite = rewrite
    try:
        yield
    finally:
        del _thread.rewrite


def compile_model(runner: NodeRunner, unique_id: str, full_refresh: bool) -> str:
    """The model's SQL under its own name, so that `this` and `is_incremental()` refer to the real table."""
    return runner._context.copy().run(runner._compile, runner._copy_of(unique_id, full_refresh))


def run_at(runner: NodeRunner, unique_id: str, stage: Relation, *, exists: bool, **options: Any) -> RunResult:
    """Has dbt build a node in a staging table. On-run-end hooks do not get this result."""
    relation = _as_dbt(runner, stage)
    if exists:
        runner.adapter.cache.add(relation)
    try:
        return runner.run(unique_id, at=stage, is_reported=False, **options)
    finally:
        runner.adapter.cache.drop(relation)


def count_as_published(runner: NodeRunner, result: RunResult, table: Relation) -> None:
    """Does for the published table what dbt does after it has built one: grants, docs and bookkeeping."""
    unique_id, relation = result.node.unique_id, _as_dbt(runner, table)
    runner.adapter.cache.drop(relation)
    runner.adapter.cache.add(relation)

    def finish(node: Any) -> None:
        with runner._connection(unique_id, node):
            context = generate_runtime_model_context(node, runner.invocation.config, runner.manifest)
            context["apply_grants"](relation, node.config.get("grants"), should_revoke=True)
            context["persist_docs"](relation, context["model"])

    runner._context.copy().run(finish, runner._copy_of(unique_id, False))
    result.node = runner.nodes[unique_id]
    runner.report(result)


def can_be_replaced(runner: NodeRunner, unique_id: str, table: Any) -> bool:
    """Whether Google's `table` has the model's layout. If not, dbt drops it before it builds."""
    adapter, config = runner.adapter, runner.nodes[unique_id].config
    partitions = adapter.parse_partition_by(config.get("partition_by"))
    return adapter._partitions_match(table, partitions) and adapter._clusters_match(
        table, config.get("cluster_by")
    )


def hooks_source(runner: NodeRunner, unique_id: str) -> str:
    """The text of a model's hooks, and of the project's macros that they call."""
    config = runner.nodes[unique_id].config
    texts = [hook.sql for hook in (*config.pre_hook, *config.post_hook)]
    macros = [m for m in runner.manifest.macros.values() if texts and m.package_name not in _BUILT_IN]
    for text in texts:  # the list grows
        names = set(re.findall(r"\w+", text))
        texts += [
            m.macro_sql for m in macros if m.name.rpartition("__")[2] in names and m.macro_sql not in texts
        ]
    return "\n".join(texts)


def _as_dbt(runner: NodeRunner, table: Relation) -> Any:
    database = table.database or runner.invocation.config.credentials.database
    return runner.adapter.Relation.create(database, table.schema, table.name, type="table")


def forget_finished_jobs(runner: NodeRunner) -> None:
    """Keeps each thread's last job. The adapter would try to cancel every job that it ever started."""
    for job_ids in list(runner.adapter.connections.jobs_by_thread.values()):
        del job_ids[:-1]


def compile_without_jobs(runner: NodeRunner, unique_id: str) -> str | None:
    """A model's SQL, with no hook run. None if rendering it takes a query, or fails."""

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise DbtRuntimeError("This call could write, or be billed.")

    adapter, node = copy(runner.adapter), runner._copy_of(unique_id, False)
    vars(adapter).update({name: refuse for name in adapter._available_ if name not in _FREE_METHODS})
    with runner.activate(full_refresh=False, log=None):
        FACTORY.adapters[adapter.type()] = adapter  # until the invocation ends
        adapter.cache.clear()
        try:
            with adapter.connection_named(unique_id, node):
                return Compiler(adapter.config).compile_node(node, runner.manifest, write=False).compiled_code
        except DbtBaseException:
            return None
