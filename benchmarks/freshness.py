"""From an inserted event to a queryable mart, beside the best stock set-up. Prints a Markdown table.

python -m benchmarks.freshness [latency] [endurance] [large]
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from tabulate import tabulate

from benchmarks.events import connect, insert, latencies, steady
from benchmarks.sample_projects import bare_sql, write_dbt, write_sqlx
from benchmarks.servers import BIN, Server, ours, prepare_stock, run, stock

STOCK_TICK_SECONDS = 5
IDLE_SECONDS = 40
LOAD_SECONDS = 40
REBUILDS = 1000
FILLER_MODELS = 1993
LOAD = "from {} import defs; defs.get_repository_def().load_all_definitions()"


class Row(NamedTuple):
    case: str
    ours: str
    peer: str
    result: str
    target: str


def faster(case: str, mine: float, theirs: float, target: str) -> Row:
    return Row(case, f"{mine:.2f} s", f"{theirs:.2f} s", f"{theirs / mine:.1f}x faster", target)


def singles(server: Server, count: int, rest: float, *tables: str) -> list[float]:
    """Each event comes at a random moment, after the last run has ended and `rest` more seconds."""
    measured = []
    for _ in range(count + 2):
        runs = None
        while runs != (runs := server.instance.get_runs_count()):  # or the event could join an earlier run
            server.wait_until_idle()
            time.sleep(rest + random.random())
        measured += latencies(server.database, [0], *tables)
        server.wait_until_idle()
    return measured[2:]  # the first ones wait for the server to start


def p95_under_load(server: Server) -> float:
    return quantiles(latencies(server.database, steady(10, LOAD_SECONDS)), n=20)[-1]


def idle(server: Server) -> tuple[float, int]:
    """The share of one core, and the number of runs."""
    server.wait_until_idle()
    time.sleep(2 * STOCK_TICK_SECONDS)
    cpu, runs = server.cpu_seconds(), server.instance.get_runs_count()
    time.sleep(IDLE_SECONDS)
    return (server.cpu_seconds() - cpu) / IDLE_SECONDS, server.instance.get_runs_count() - runs


def bare_seconds(database: Path) -> float:
    with connect(database) as connection:
        times = []
        for _ in range(20):
            insert(connection, "events")
            started = time.monotonic()
            for statement in bare_sql():
                connection.execute(statement).fetchall()
            times.append(time.monotonic() - started)
    return median(times)


def latency(folder: Path) -> Iterator[Row]:
    write_dbt(folder / "stock")
    with stock(folder / "stock") as server:
        # The rest lets its sensor begin a tick, so that it is always waiting when an event comes.
        stock_median = median(singles(server, 7, STOCK_TICK_SECONDS))
        stock_p95, (stock_cpu, _) = p95_under_load(server), idle(server)
    write_dbt(folder / "dbt")
    with ours(folder / "dbt") as server:
        dbt_median, p95 = median(singles(server, 30, 0.3)), p95_under_load(server)
        cpu, runs = idle(server)
    write_sqlx(folder / "sqlx")
    with ours(folder / "sqlx") as server:
        sqlx_median = median(singles(server, 30, 0.3))
    bare = bare_seconds(folder / "dbt" / "db.duckdb")

    yield faster(
        "6 dbt models, 10 tests, single events: median", dbt_median, stock_median, "25x, aiming for 30x"
    )
    yield faster("The same at 10 events a second: p95", p95, stock_p95, "8x")
    yield faster("The same graph in SQLX: median", sqlx_median, stock_median, "15x")
    for name, seconds in (("dbt", dbt_median), ("SQLX", sqlx_median)):
        yield Row(
            f"{name} beside the bare SQL", f"{seconds:.2f} s", f"{bare:.3f} s", f"{seconds / bare:.0f}x", ""
        )
    extra = f"{100 * (cpu - stock_cpu):+.1f} points, {runs} runs"
    yield Row("Idle: share of a core", f"{cpu:.1%}", f"{stock_cpu:.1%}", extra, "under +10, no runs")


def build_large(folder: Path) -> None:
    if not (root := folder / "large").exists():
        write_dbt(root, leaf=True, filler=FILLER_MODELS)
        run(root, BIN / "pipelines", "sync")


def large(folder: Path) -> Iterator[Row]:
    write_dbt(folder / "small", leaf=True)
    build_large(folder)
    medians = {}
    for name in ("small", "large"):
        with ours(folder / name) as server:
            medians[name] = median(singles(server, 20, 0.5, "pings", "leaf"))
    big, small = medians["large"], medians["small"]
    case = "One leaf among 2,000 models and 4,000 tests, beside the small project"
    yield Row(case, f"{big:.2f} s", f"{small:.2f} s", f"{big / small:.1f}x the time", "at most 3x")

    root = folder / "large"
    prepare_stock(root)
    mine = median(run(root, sys.executable, "-c", LOAD.format("pipelines.location")) for _ in range(3))
    theirs = median(
        run(root / "project", BIN / "dbt", "parse")
        + run(root, sys.executable, "-c", LOAD.format("benchmarks.stock_definitions"))
        for _ in range(3)
    )
    yield faster("Loading its definitions, unchanged", mine, theirs, "2x")


def endurance(folder: Path, *, with_large: bool) -> Iterator[Row]:
    write_dbt(folder / "endurance")
    with ours(folder / "endurance") as server:

        def rebuilds(count: int) -> tuple[float, float]:
            measured = []
            for _ in range(count):
                measured += latencies(server.database, [random.uniform(0.05, 0.15)])
                server.wait_until_idle()
            worker = [server.process, *server.process.children()]
            return median(measured), sum(process.memory_info().rss for process in worker) / 1e6

        first = rebuilds(50)
        with ThreadPoolExecutor() as pool:  # these are not timed, so the large project is built meanwhile
            building = pool.submit(build_large, folder) if with_large else None
            for _ in range(REBUILDS - 100):
                latencies(server.database, [0])
                server.wait_until_idle()
        if building:
            building.result()
        last = rebuilds(50)
    for place, (name, form) in enumerate((("median latency", "{:.2f} s"), ("worker memory", "{:.0f} MB"))):
        case, change = (
            f"{REBUILDS:,} rebuilds, last 50 beside first 50: {name}",
            last[place] / first[place] - 1,
        )
        yield Row(case, form.format(last[place]), form.format(first[place]), f"{change:+.0%}", "within 20%")


def main() -> None:
    parts = {
        "latency": latency,
        "endurance": lambda folder: endurance(folder, with_large="large" in chosen),
        "large": large,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    chosen, rows = parser.parse_args().parts, []
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen:
            for row in parts[name](Path(folder)):
                print(*row, sep=" | ", file=sys.stderr)
                rows.append(row)
    print(tabulate(rows, ["Case", "Ours", "Peer", "Result", "Target"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
