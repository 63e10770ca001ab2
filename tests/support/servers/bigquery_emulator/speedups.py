"""Patches of `local-bigquery` that only save time. The launcher imports this before it adds its own.

The emulator keeps its bookkeeping in DuckDB, where one request costs dozens of queries, and it keeps the
result of every job as a table, which slows each later look at the catalog.
"""

import hashlib
import json
import threading
import time
from collections import defaultdict, deque

import duckdb
from local_bigquery.catalog import metadata, tables
from local_bigquery.engine import database
from local_bigquery.jobs import query, store
from local_bigquery.models import Job, RowAccessPolicy, Table

RESULT_SECONDS = 60  # BigQuery keeps a job's result for a day, and a test reads it at once


def replaces(module, name):
    """Puts the decorated function in place of `module.name`. It gets the original as its first argument."""
    original = getattr(module, name)
    return lambda patch: setattr(module, name, lambda *given, **named: patch(original, *given, **named))


# Metadata is kept in memory. Row access policies stay in DuckDB, where other code reads them.

resources = defaultdict(dict)  # by model and project: each resource's JSON, by its keys


def matching(model, keys):
    kept = resources[model, keys[0]]
    if len(keys) == len(database.RESOURCES[metadata.KINDS[model]]):
        return {keys: text} if (text := kept.get(keys)) else {}
    return {found: text for found, text in kept.copy().items() if found[: len(keys)] == keys}


@replaces(metadata, "list_")
def list_resources(original, model, *keys):
    if model is RowAccessPolicy:
        return original(model, *keys)
    return [model.model_validate_json(text) for text in matching(model, keys).values()]


@replaces(metadata, "save")
def save_resource(original, resource, *keys):
    if isinstance(resource, RowAccessPolicy):
        return original(resource, *keys)
    body = resource.dump() | {"etag": None}
    etag = hashlib.md5(json.dumps(body, sort_keys=True).encode()).hexdigest()
    resources[type(resource), keys[0]][keys] = json.dumps(body | {"etag": etag})
    return resource.replace(etag=etag)


@replaces(metadata, "delete")
def delete_resources(original, model, *keys):
    for found in matching(model, keys):
        resources[model, keys[0]].pop(found, None)
    original(model, *keys)  # with their IAM policies


# Jobs are kept in memory, and a project's are copied to DuckDB only before something lists them.

jobs = {}  # each job's JSON, by its project and id
unlisted = defaultdict(set)  # by project, the ids of the jobs that have changed since the last copy
listing = threading.Lock()
save_job_in_duckdb = store.save


@replaces(store, "save")
def save_job(original, job):
    project, job_id = job.jobReference.projectId, job.jobReference.jobId
    jobs[project, job_id] = json.dumps(job.dump())
    unlisted[project].add(job_id)
    return job


@replaces(store, "load")
def load_job(original, project, job_id):
    return Job.model_validate_json(text) if (text := jobs.get((project, job_id))) else None


def copy_jobs(project):
    with listing:
        while unlisted[project]:
            save_job_in_duckdb(store.load(project, unlisted[project].pop()))


@replaces(store, "list_")
def list_jobs(original, project, *filters, **named):
    copy_jobs(project)
    return original(project, *filters, **named)


@replaces(store, "delete")
def delete_job(original, project, job_id):
    for child in store.list_(project, parent_job_id=job_id):
        jobs.pop((project, child.jobReference.jobId), None)
    jobs.pop((project, job_id), None)
    original(project, job_id)


# Results expire, and a table is found without a scan of the catalog's views or of other results.

results = deque()  # oldest first: when each was made, and its table
expiring = threading.Lock()


@replaces(query, "execute")
def execute(original, cursor, project, job_id, config, *options):
    if "JOBS" in config.query.upper():  # a view in INFORMATION_SCHEMA
        copy_jobs(project)
    statistics, children, destination = original(cursor, project, job_id, config, *options)
    with expiring:
        if destination and (table := tables.reference(destination))[1] == tables.RESULTS:
            results.append((time.monotonic(), table))
        while results and results[0][0] < time.monotonic() - RESULT_SECONDS:
            table = results.popleft()[1]
            database.execute(f"DROP TABLE IF EXISTS {tables.name(*table)}")
            resources[Table, table[0]].pop(table, None)
    return statistics, children, destination


@replaces(database, "objects")
def objects(original, catalog, schema, table=None):
    """A table's size is left out, as the launcher counts its rows."""
    if table is None:
        return original(catalog, schema)
    if (catalog, schema) == ("emulator", tables.RESULTS):
        try:
            database.fetch("FROM pragma_table_info(?)", [database.quote(catalog, schema, table)])
        except duckdb.CatalogException:
            return []
        return [(table, "TABLE", 0)]
    for kind in ("table", "view"):
        where = f"database_name = ? AND schema_name = ? AND {kind}_name = ?"
        if database.fetch(f"SELECT 1 FROM duckdb_{kind}s() WHERE {where}", [catalog, schema, table]):
            return [(table, kind.upper(), 0)]
    return []
