"""A `sync`, in a process of its own, that is killed at a chosen boundary between a transfer's steps."""

import itertools
import os
import signal
from dataclasses import replace

from pipelines.core.engine import Engine
from pipelines.core.record_table import RecordTable
from pipelines.core.requests import build_request, sync_request
from pipelines.engines.duckdb.bulk import DuckDBBulk
from pipelines.engines.duckdb.engine import DuckDBEngine
from pipelines.engines.duckdb.settings import DuckDBSettings
from pipelines.engines.postgres.bulk import PostgresBulk
from pipelines.engines.postgres.engine import PostgresEngine
from pipelines.execution.executor import execute
from pipelines.tools.transfer.builder import TransferBuilder
from pipelines.tools.transfer.destination import Destination
from pipelines.tools.transfer.in_place import InPlaceBulk
from pipelines.tools.transfer.spool import Spool
from pipelines.workspace import Workspace

STEPS = [
    (Spool, "fill"),
    (Destination, "overlap"),
    *((bulk, step) for bulk in (DuckDBBulk, PostgresBulk) for step in ("load", "replace")),
    *((InPlaceBulk, step) for step in ("merge", "append")),
    *((engine, "drop") for engine in (DuckDBEngine, PostgresEngine)),
    (RecordTable, "write"),
    (TransferBuilder, "build"),
]


def sync(root, boundary=None, transactions=True):
    passed = itertools.count()

    def dying_after(step):
        def run(*arguments, **options):
            result = step(*arguments, **options)
            if next(passed) == boundary:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return run

    for owner, name in STEPS:
        setattr(owner, name, dying_after(getattr(owner, name)))
    if not transactions:  # DuckDB then commits each statement, as BigQuery and RisingWave do
        DuckDBSettings.capabilities = replace(DuckDBSettings.capabilities, transactions=False)
        DuckDBEngine.transaction = Engine.transaction
    workspace = Workspace.load(root, "prod")
    report = execute(workspace, sync_request(workspace.graph))
    assert report.ok, report.failed


def build_often(root, key, times):
    workspace = Workspace.load(root, "prod")
    for _ in range(times):
        report = execute(workspace, build_request(workspace.graph, [key]))
        assert report.ok, report.failed
