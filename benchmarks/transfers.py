"""Transfers: how much moves, how much memory it takes, and speed beside dlt.

    python -m benchmarks.transfers [--scale 0.01]

It needs the `bench` extra and PostgreSQL's programs, and starts its own server on loopback.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import duckdb
import pyarrow as pa
import tomlkit
from tabulate import tabulate

from pipelines.core.requests import sync_request
from pipelines.execution.executor import execute
from pipelines.workspace import Workspace
from tests.support.servers import open_engine, postgres

KEY = "dst/landing/events"
EVENTS = """
CREATE TABLE events AS SELECT
  n::bigint AS id, (n % 50000)::integer AS customer, md5(n::text) AS token, 'kind ' || n % 7 AS kind,
  (n % 100000 / 100.0)::decimal(12, 2) AS amount, n / 7::float8 AS score, n % 3 = 0 AS flagged,
  TIMESTAMP '2024-01-01' + n * INTERVAL '1 second' AS updated_at
FROM generate_series(1, {rows}) AS numbers (n)
"""
TOTALS = "SELECT count(*) AS a, sum(amount) AS b, max(token) AS c, sum(customer) AS d FROM {table}"


def new_project(folder, source):
    root = Path(tempfile.mkdtemp(dir=folder))
    transfer = {"from": "src/public/events", "key": ["id"], "cursor": "updated_at"}
    engines = {"src": source, "dst": {"type": "duckdb", "path": "copy.duckdb"}}
    (root / "pipelines.toml").write_text(tomlkit.dumps({"engines": engines, "transfers": {KEY: transfer}}))
    return root


def sync(root):
    """Returns the seconds taken and the rows moved."""
    started = time.perf_counter()
    workspace = Workspace.load(root, "prod")
    report = execute(workspace, sync_request(workspace.graph))
    workspace.close()
    assert report.ok, report.failed
    return time.perf_counter() - started, report.built[KEY].metadata["rows_moved"]


def sync_memory(root):
    """Megabytes at the peak: Python's objects and Arrow's buffers, and then the whole process."""
    tracemalloc.start()
    sync(root)
    python_side = tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory()
    unit = 1 if sys.platform == "darwin" else 1024
    return python_side / 1e6, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def load_with_dlt(root, source):
    os.environ.update(RUNTIME__DLTHUB_TELEMETRY="false", DLT_DATA_DIR=str(root / "dlt"))
    import dlt
    from dlt.sources.sql_database import sql_table

    started = time.perf_counter()
    url = "postgresql+psycopg2://{user}:{password}@{host}:{port}/{dbname}".format(**source)
    destination = dlt.destinations.duckdb(str(root / "copy.duckdb"))
    pipeline = dlt.pipeline("events", destination=destination, dataset_name="landing")
    table = sql_table(url, "events", backend="pyarrow", reflection_level="full_with_precision")
    pipeline.run(table, write_disposition="replace", loader_file_format="parquet")
    return time.perf_counter() - started


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def check_copy(root, engine):
    with duckdb.connect(root / "copy.duckdb") as copy:
        got = copy.execute(TOTALS.format(table="landing.events")).fetchone()
    assert got == tuple(engine.query(TOTALS.format(table="events"))[0].values())


def little_moves(folder, source, engine, rows):
    root, changed = new_project(folder, source), max(1, rows // 5000)
    first, _ = in_new_process(sync, root)
    engine.execute(
        f"UPDATE events SET amount = amount + 1 WHERE id > {rows - 100 * changed} AND id % 100 = 0"
    )
    seconds, moved = in_new_process(sync, root)
    check_copy(root, engine)
    result = f"{seconds / first:.0%}: {seconds:.1f} s against {first:.1f} s; {moved:,} rows move"
    return f"{changed:,} recent rows of {rows:,} change, and their cursor does not", result, "at most 20%"


def memory(folder, source, engine, rows):
    root = new_project(folder, source)
    python_side, process = in_new_process(sync_memory, root)
    check_copy(root, engine)
    result = f"{python_side:.0f} MB; {process:.0f} MB with the DuckDB in the same process"
    return f"Python-side memory, {rows:,} rows", result, "under 500 MB"


def speed(folder, source, engine, rows, repeats=3):
    ours, theirs = [], []
    for _ in range(repeats):
        root, other = new_project(folder, source), new_project(folder, source)
        ours.append(in_new_process(sync, root)[0])
        theirs.append(in_new_process(load_with_dlt, other, source))
        check_copy(root, engine)
        check_copy(other, engine)
    mine, peer = statistics.median(ours), statistics.median(theirs)
    result = f"{peer / mine:.1f}x: {mine:.1f} s against {peer:.1f} s"
    return f"{rows:,} rows against dlt's Arrow back end, median of {repeats}", result, "2.5x"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1, help="multiplies every table's size")
    scale = parser.parse_args().scale
    if not find_spec("dlt"):
        parser.error("dlt is not installed. Install this package with its [bench] extra.")
    results = []
    for millions, cases in ((1, (speed, memory)), (10, (memory,)), (5, (little_moves,))):
        rows = round(millions * 1e6 * scale)
        with postgres.fresh() as source, tempfile.TemporaryDirectory() as folder:
            print(f"Making {rows:,} rows", file=sys.stderr)
            engine = open_engine(source)
            engine.execute(EVENTS.format(rows=rows))
            engine.execute("VACUUM ANALYZE events")
            results += [case(folder, source, engine, rows) for case in cases]
            engine.close()
    print(tabulate(results, ["PostgreSQL to DuckDB", "Result", "Target"], tablefmt="github"))


if __name__ == "__main__":
    main()
