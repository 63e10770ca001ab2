"""From an inserted event to a queryable mart on one Spark server, beside the best stock set-up.

python -m benchmarks.spark [--events N] [--rows N]
"""

import argparse
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

from pyhive.exc import OperationalError
from tabulate import tabulate

from benchmarks.events import spark_query
from benchmarks.freshness import STOCK_TICK_SECONDS, faster
from benchmarks.sample_projects import EVENTS, write_dbt_project
from benchmarks.servers import Server, ours, stock
from tests.support.servers import engines_toml, spark

_PATIENCE_SECONDS = 300
_CONFIG = """
[projects.bench]
path = "project"
schema = "ours"

[streams."db/raw/events"]
min_interval = "0s"
"""


def latency(warehouse: spark.Server, schema: str) -> float:
    """Spark is asked for the mart only when its files have changed, so that waiting costs it nothing."""
    [(event,)] = spark_query(warehouse.port, "select max(id) + 1 from raw.events")
    mart = warehouse.folder / "spark-warehouse" / f"{schema}.db" / "mart"
    seen = set(mart.glob("part-*"))
    spark_query(
        warehouse.port, f"insert into raw.events select {event}, 1, 'View', 1, timestamp '2024-01-01'"
    )
    started = time.monotonic()
    while time.monotonic() - started < _PATIENCE_SECONDS:
        with suppress(OperationalError, FileNotFoundError):  # dbt-spark drops a table to build it again
            if (files := set(mart.glob("part-*"))) and files != seen:
                if spark_query(warehouse.port, f"select last_id from {schema}.mart") == [(event,)]:
                    return time.monotonic() - started
                seen = files
        time.sleep(0.02)
    raise TimeoutError(f"An event never reached {schema}.mart.")


def singles(server: Server, warehouse: spark.Server, schema: str, count: int, rest: float) -> float:
    """The median. Each event comes at a random moment, after the last run and `rest` more seconds."""
    measured = []
    for _ in range(count + 1):
        runs = None
        while runs != (runs := server.instance.get_runs_count()):
            server.wait_until_idle()
            time.sleep(rest + random.random())
        measured.append(latency(warehouse, schema))
        print(f"{schema}: {measured[-1]:.2f} s", flush=True)
    server.wait_until_idle()
    return median(measured[1:])  # the first waits for the server to start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=5, help="timed for each set-up")
    parser.add_argument("--rows", type=int, default=EVENTS, help="in the stream at the start")
    options, warehouse = parser.parse_args(), spark.Server(for_tiny_tables=False)
    spark_query(warehouse.port, "create schema raw")
    spark_query(
        warehouse.port,
        "create table raw.events as select id, id % 1000 as user_id, "
        "array('View', 'Click', 'Buy')[id % 3] as kind, id % 97 as amount, "
        f"timestamp_seconds(1704067200 + id * 20) as happened_at from range({options.rows})",
    )
    table = {**warehouse.table, "threads": 4}
    with tempfile.TemporaryDirectory() as folder:
        write_dbt_project(root := Path(folder, "stock"))
        with stock(root, {**table, "schema": "stock"}) as server:
            theirs = singles(server, warehouse, "stock", options.events, STOCK_TICK_SECONDS)
        write_dbt_project(root := Path(folder, "ours"))
        (root / "pipelines.toml").write_text(engines_toml(db={**table, "billed": False}) + _CONFIG)
        with ours(root, "--env", "prod") as server:
            mine = singles(server, warehouse, "ours", options.events, 3)
    row = faster("6 dbt models, 10 tests on Spark, single events: median", mine, theirs, "2x")
    print(tabulate([row], ["Case", "Ours", "Peer", "Result", "Target"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
