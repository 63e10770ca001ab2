"""Serves `local-bigquery` on a free loopback port, which it prints. Ends when its standard input closes.

This runs in the emulator's own Python. The patches make it need no download, and make it follow Google's
documentation in what jobs keep and destroy. It logs each statement that succeeds, for the analyzer.
"""

import functools
import json
import os
import re
import socket
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import uvicorn
from local_bigquery import app
from local_bigquery.catalog import datasets, metadata, names, row_access, tabledata, tables
from local_bigquery.engine import database
from local_bigquery.errors import STATUSES, BigQueryError
from local_bigquery.jobs import query, runner, store
from local_bigquery.models import JobConfigurationQuery, JobStatistics, RowAccessPolicy, Table
from local_bigquery.settings import settings
from local_bigquery.sql import dialect, native, script
from local_bigquery.sql.rules import information_schema
from speedups import replaces

metadata_lock = threading.RLock()
job_thread = (
    threading.local()
)  # `statements` has the statistics and text of those that this thread's job has run


# Plain in-memory databases, and no geography: DuckLake and the spatial extension are downloads.


@functools.cache
def connect():
    connection = duckdb.connect(
        config={"TimeZone": "UTC", "autoinstall_known_extensions": False, "threads": 1}
    )
    connection.execute("ATTACH ':memory:' AS emulator; ATTACH ':memory:' AS bq")
    connection.execute(database.EMULATOR_SCHEMA)
    native.register(connection)
    for path in dialect.FUNCTIONS:
        if path.stem != "geography":
            connection.execute(dialect.MACRO.sub(r"CREATE MACRO bq.main.\1", path.read_text()))
    return connection


def attach(connection, project):
    connection.execute(f"ATTACH IF NOT EXISTS ':memory:' AS {database.quote(project)}")
    database._attached.add(project)


database._connect = connect
database._attach = attach
database.projects = lambda: sorted(database._attached)


# Exact row counts, and a modification time that moves with every write.


@replaces(tables, "_lookup")
def lookup(original, *table):
    found = original(*table)
    if found and found[0] == "TABLE":
        return "TABLE", database.fetch(f"SELECT count(*) FROM {tables.name(*table)}")[0][0]
    return found


def atomically(original, *arguments):
    with metadata_lock:
        return original(*arguments)


# No client sees half of a table, and the second of two that race to create one is told that it exists.
for operation in ("create", "delete", "get", "list_"):
    replaces(tables, operation)(atomically)
replaces(metadata, "save")(atomically)


def touch(table):
    with metadata_lock:
        if table[1] and table[1] != tables.RESULTS and tables.exists(*table):
            before = metadata.load(Table, *table)
            now = max(int(metadata.now()), int(before.lastModifiedTime) + 1 if before else 0)
            tables.annotate(table, Table(lastModifiedTime=str(now)))


@replaces(query, "_run")
def run_statement(original, cursor, tree, context, destination, config, dry_run, isolated):
    is_dml = isinstance(tree, names.DML)
    if is_dml and is_sandbox(context.project_id):
        raise BigQueryError(
            "billingNotEnabled", f"{NO_BILLING} DML queries are not allowed in the free tier."
        )
    statistics = original(cursor, tree, context, destination, config, dry_run, isolated)
    if not dry_run and is_dml and (target := names.target(tree)):
        touch(table := names.reference(target, context.project_id, context.dataset_id))
        ids = dict(zip(("projectId", "datasetId", "tableId"), table, strict=True))
        statistics = statistics.replace(ddlTargetTable=ids)  # `done` makes it the job's destination
    elif not dry_run and statistics.ddlOperationPerformed == "REPLACE" and statistics.ddlTargetTable:
        metadata.delete(RowAccessPolicy, *tables.reference(statistics.ddlTargetTable))
    vars(job_thread).setdefault("statements", []).append((statistics, tree.sql(dialect="bigquery")))
    return statistics


@replaces(row_access, "predicate")
def predicate(original, *table):
    """The emulator cannot MERGE into a filtered table. BigQuery can, if the filter is TRUE."""
    condition = original(*table)
    return None if condition and condition.strip("() ").upper() == "TRUE" else condition


@replaces(runner, "_done")
def done(original, job, statistics, error=None):
    passed = vars(job_thread).pop("statements", [])
    if error and statistics.query and passed:  # a script that fails keeps the jobs of its first statements
        statistics = statistics.replace(query={"statementType": "SCRIPT"})
        parent = job.jobReference
        for number, (statement, text) in enumerate(passed):
            own = job.configuration.replace(query=job.configuration.query.replace(query=text))
            child = runner._job(parent.projectId, f"script_job_{parent.jobId}_{number}", own)
            store.save(runner._done(child, JobStatistics(parentJobId=parent.jobId, query=statement)))
    if statistics.query and statistics.query.statementType in ("INSERT", "MERGE", "UPDATE", "DELETE"):
        written = job.configuration.query.replace(destinationTable=statistics.query.ddlTargetTable)
        job = job.replace(configuration=job.configuration.replace(query=written))
        statistics = statistics.replace(query=statistics.query.without("ddlTargetTable"))
    return original(job, statistics, error)


@replaces(tabledata, "insert_all")
def insert_all(original, project, dataset, table, body):
    reply = original(project, dataset, table, body)
    touch((project, dataset, table))
    return reply


@replaces(tables, "write")
def write(original, cursor, sql, parameters, table, config, *arguments, **options):
    created = original(cursor, sql, parameters, table, config, *arguments, **options)
    if config.writeDisposition == "WRITE_TRUNCATE" and table[1] != tables.RESULTS:
        metadata.delete(RowAccessPolicy, *table)
        tables.annotate(table, Table(schema={"fields": []}))  # with its descriptions and policy tags
    touch(table)
    return created


# A partition's modification time moves when rows are written to it, and not when some are only deleted.
# The emulator lists no times or sizes, no ranges of integers, and no partition for values out of range.

partition_times = {}  # by a partition's table and id: its rows' hashes, and when the last new one was seen


def partition_id(table):
    """SQL for a row's."""
    if layout := table.rangePartitioning:
        value, span = database.quote(layout.field), layout.range
        in_range = f"{value} >= {span.start} AND {value} < {span.end}"
        name = f"({value} - ({value} - ({span.start})) % {span.interval})::VARCHAR"
    elif (layout := table.timePartitioning) and layout.field:
        value = database.quote(layout.field)
        in_range = f"year({value}) BETWEEN 1960 AND 2159"
        name = f"strftime({value}, '{information_schema.PARTITION_FORMATS[layout.type or 'DAY']}')"
    else:
        return "NULL::VARCHAR"
    return (
        f"CASE WHEN {value} IS NULL THEN '__NULL__' WHEN {in_range} THEN {name} ELSE '__UNPARTITIONED__' END"
    )


def partitions(project, dataset, original=information_schema.partitions):
    columns, listed = original(project, dataset)
    rows = []
    for table in dict.fromkeys(tuple(row[:3]) for row in listed):
        if (stored := tables.load(*table)).type != "TABLE":
            continue
        sql = f"SELECT {partition_id(stored)}, list(hash(t)) FROM {tables.name(*table)} t GROUP BY 1"
        for name, hashes in database.fetch(sql):
            known, modified = partition_times.get((*table, name), (set(), None))
            modified = modified if known >= set(hashes) else datetime.now(UTC).isoformat()
            partition_times[*table, name] = set(hashes), modified
            rows.append([*table, name, len(hashes), "ACTIVE", 8 * len(hashes), modified])
    return [*columns, "total_logical_bytes INT64", "last_modified_time TIMESTAMP"], rows


information_schema.VIEWS["PARTITIONS"] = partitions


# dbt's insert_overwrite sets one variable from a struct, which the emulator takes for a value.


@replaces(script.Interpreter, "set")
def set_variable(original, interpreter, statement):
    one = r"\bset \((\w+)\) = \(\s*select as struct\b"
    statement.text = re.sub(one, r"set \1 = (select", statement.text)
    return original(interpreter, statement)


# A copy takes its source's schema, layout and expiry, and cannot change a table's layout.


def copy_table(cursor, config, upload, original=runner.HANDLERS["copy"]):
    source = tables.load(*tables.reference((config.sourceTables or [config.sourceTable])[0]))
    target = tables.reference(config.destinationTable)
    existing = tables.load(*target) if tables.exists(*target) else source
    if existing.only(*tables.LAYOUT).dump() != source.only(*tables.LAYOUT).dump():
        raise BigQueryError("invalid", "Incompatible table partitioning specification.")
    statistics = original(cursor, config, upload)
    tables.annotate(target, source.only("schema", "expirationTime", *tables.LAYOUT))
    return statistics


runner.HANDLERS["copy"] = copy_table


# A project whose id starts with `sandbox` has no billing: it refuses DML, and its tables must expire.

NO_BILLING = "Billing has not been enabled for this project."
STATUSES["billingNotEnabled"] = (403, "PERMISSION_DENIED")


def is_sandbox(project):
    return project.startswith("sandbox")


@replaces(datasets, "_defaults")
def dataset_defaults(original, project, dataset):
    made = original(project, dataset)
    return made.replace(defaultTableExpirationMs=str(60 * 86_400_000)) if is_sandbox(project) else made


@replaces(tables, "update")
def update_table(original, project, dataset, table, body, *arguments):
    if is_sandbox(project) and "expirationTime" in body.model_fields_set and not body.expirationTime:
        message = "Table expiration time must be less than 60 days while in sandbox mode."
        raise BigQueryError("billingNotEnabled", f"{NO_BILLING} {message}")
    return original(project, dataset, table, body, *arguments)


# The log of statements.


def tables_named_in(sql, project):
    found = {}
    for name in set(re.findall(r"[\w-]+(?:\.[\w-]+){1,2}", sql.replace("`", ""))):
        table = (project, *name.split("."))[-3:]
        if table[0] in database._attached and database.objects(*table):
            found[name] = [column.dump() for column in tables.columns(*table)]
    return found


@replaces(tables, "create")
def create_view(original, project, dataset, body, translate):
    created = original(project, dataset, body, translate)
    if body.view:
        log_statement(JobConfigurationQuery(query=body.view.query), tables_named_in(body.view.query, project))
    return created


def log_statement(config, named):
    parameters = [
        {"name": p.name, "parameterType": p.parameterType.dump()} for p in config.queryParameters or ()
    ]
    with metadata_lock, (settings.data_dir / "statements").open("a") as log:
        print(json.dumps({"sql": config.query, "tables": named, "parameters": parameters}), file=log)


# Jobs report made-up costs that are not zero, and CREATE TABLE AS has the destination that dbt reads.


@replaces(query, "execute")
def execute(original, cursor, project, job_id, config, dry_run=False, session=None):
    started = time.monotonic()
    is_ours = job_id and "dbt_invocation_id" not in (runner.get(project, job_id).configuration.labels or {})
    named = tables_named_in(config.query, project) if is_ours else {}
    statistics, children, destination = original(cursor, project, job_id, config, dry_run, session)
    if is_ours:
        log_statement(config, named)
    read = [table for part in children or [statistics] for table in part.referencedTables or []]
    sizes = [found[1] * 8 for table in read if (found := tables._lookup(*tables.reference(table)))]
    statistics = statistics.replace(totalBytesProcessed=str(sum(sizes)))
    if not dry_run:
        milliseconds = 1 + int(1000 * (time.monotonic() - started))
        statistics = statistics.replace(totalBytesBilled=str(sum(sizes)), totalSlotMs=str(milliseconds))
        if statistics.statementType == "CREATE_TABLE_AS_SELECT":
            destination = statistics.ddlTargetTable
    return statistics, children, destination


def exit_with_parent():
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    settings.data_dir = Path(sys.argv[1])
    runner.SUBMIT_WAIT_MS = 500
    threading.Thread(target=exit_with_parent, daemon=True).start()
    database.connection()
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)).run([listener])
