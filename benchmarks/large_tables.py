"""Whether a change's cost, and the cost of waiting for one, follow a table's size. Prints a Markdown table.

python -m benchmarks.large_tables [duckdb] [postgres] [streams] [--rows 10000000]
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

import psutil
import tomlkit
from tabulate import tabulate

from benchmarks.servers import Server, ours
from tests.support.project import Project
from tests.support.servers import open_engine, postgres

SMALL_ROWS = 100_000
EVENTS = 12
STREAMS = 50
START_SECONDS = 40  # for the server's start, and its first exact look
IDLE_SECONDS = 120
UNRELATED_WRITES_PER_SECOND = 2
ROWS = """
CREATE TABLE raw.{name} AS SELECT n::bigint AS id, (n % 50000)::integer AS customer, 'kind ' || n % 7 AS kind,
  (n % 100000 / 100.0)::decimal(12, 2) AS amount,
  TIMESTAMP '2020-01-01' + n * INTERVAL '1 second' AS updated_at
FROM generate_series(1, {rows}) AS numbers (n)
"""
MODEL = """
{{ config(materialized='incremental', unique_key='id', indexes=INDEXES) }}
select * from {{ source('raw', 'NAME') }}
{% if is_incremental() %}where updated_at > (select max(updated_at) from {{ this }}){% endif %}
"""


class Site:
    """Streams that each feed a keyed incremental. The first is also copied to a second database."""

    def __init__(self, root, kind, engines, rows, streams):
        self.root, self.rows = root, rows
        self.source, self.copy = (open_engine(table) for table in engines.values())
        names = [f"events_{number}" for number in range(streams)]
        self.source.execute("CREATE SCHEMA raw; CREATE TABLE raw.unrelated (n integer)")
        for name in names:
            self.source.execute(ROWS.format(name=name, rows=rows))
            if kind == "postgres":  # the user's own statements need these to be quick
                self.source.execute(
                    f"CREATE INDEX ON raw.{name} (updated_at); CREATE INDEX ON raw.{name} (id)"
                )
                self.source.execute(f"VACUUM ANALYZE raw.{name}")
        transfer = {"from": "db/mart/fct_events_0", "key": ["id"], "cursor": "updated_at"}
        config = {
            "engines": engines,
            "projects": {"bench": {"path": "project", "engine": "db", "schema": "mart"}},
            "streams": {f"db/raw/{name}": {"cursor": "updated_at", "min_interval": "0s"} for name in names},
            "transfers": {"far/landing/events": transfer},
        }
        model = MODEL.replace("INDEXES", "[{'columns': ['updated_at']}]" if kind == "postgres" else "[]")
        tables = ", ".join(f"{{name: {name}}}" for name in names)
        Project(root).write(
            {
                "pipelines.toml": tomlkit.dumps(config),
                "project/dbt_project.yml": "name: bench\nprofile: bench\n",
                "project/models/sources.yml": f"sources: [{{name: raw, tables: [{tables}]}}]",
                **{f"project/models/fct_{name}.sql": model.replace("NAME", name) for name in names},
            }
        )
        self._clock = 0

    def close(self):
        self.source.close()
        self.copy.close()

    def latency(self, server: Server, *, is_update: bool) -> float:
        """From a write's commit until the copy shows it."""
        server.wait_until_idle()
        time.sleep(0.3 + random.random())
        self._clock += 1
        at = f"TIMESTAMP '2030-01-01' + {self._clock} * INTERVAL '1 second'"
        id_ = random.randrange(1, self.rows) if is_update else self.rows + self._clock
        self.source.execute(
            f"UPDATE raw.events_0 SET amount = 0, updated_at = {at} WHERE id = {id_}"
            if is_update
            else f"INSERT INTO raw.events_0 VALUES ({id_}, 1, 'new', 1, {at})"
        )
        started, seen = time.monotonic(), self.copy.signals.commits()
        while time.monotonic() - started < 600:
            time.sleep(0.01)
            if (now := self.copy.signals.commits()) is None or now != seen or time.monotonic() - started > 5:
                seen = now
                if self.copy.query(f"SELECT id FROM landing.events WHERE id = {id_} AND updated_at = {at}"):
                    return time.monotonic() - started
        raise TimeoutError(f"A change never reached the copy: {(self.root / 'server.log').read_text()}")

    def latencies(self, server: Server) -> list[float]:
        self.latency(server, is_update=False)  # this one waits for the server to start
        return [median(self.latency(server, is_update=u) for _ in range(EVENTS)) for u in (False, True)]

    def idle(self, server: Server) -> tuple[float, float, int]:
        """The shares of a core of `pipelines dev` and of PostgreSQL, and our most connections at one time."""
        is_postgres, most = self.source.settings.type == "postgres", 0
        connections = "SELECT count(*) - 1 AS n FROM pg_stat_activity WHERE datname = current_database()"
        ours_before, theirs_before = server.cpu_seconds(), is_postgres and postgres_seconds()
        runs, started = server.instance.get_runs_count(), time.monotonic()
        while (seconds := time.monotonic() - started) < IDLE_SECONDS:
            self.source.execute("INSERT INTO raw.unrelated VALUES (1)")
            most = max(most, is_postgres and self.source.query(connections)[0]["n"])
            time.sleep(1 / UNRELATED_WRITES_PER_SECOND)
        assert server.instance.get_runs_count() == runs, "A run started with nothing to do."
        theirs = is_postgres and postgres_seconds() - theirs_before
        return (server.cpu_seconds() - ours_before) / seconds, theirs / seconds, most


def postgres_seconds() -> float:
    master = psutil.Process(postgres.cluster().pid)
    return sum(sum(member.cpu_times()[:4]) for member in [master, *master.children()])


@contextmanager
def site(kind: str, rows: int, streams: int = 1) -> Iterator[Site]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        engines = {
            name: stack.enter_context(postgres.fresh())
            if kind == "postgres"
            else {"type": "duckdb", "path": f"{folder}/{name}.duckdb"}
            for name in ("db", "far")
        }
        yield stack.enter_context(closing(Site(Path(folder), kind, engines, rows, streams)))


def idle_row(case: str, place: Site, server: Server, target: str) -> tuple[str, ...]:
    if place.source.settings.type == "postgres":  # or its autovacuum of the new tables would be counted
        for engine in (place.source, place.copy):
            engine.execute("VACUUM ANALYZE")
    time.sleep(START_SECONDS)
    mine, theirs, connections = place.idle(server)
    server_side = f", and {theirs:.1%} in PostgreSQL; {connections} connections" if theirs else ""
    return case, f"{mine:.1%} of a core{server_side}", target


def one_stream(kind: str, rows: int) -> Iterator[tuple[str, ...]]:
    with site(kind, SMALL_ROWS) as place, ours(place.root, "--env", "prod") as server:
        small = place.latencies(server)
    with site(kind, rows) as place:
        with ours(place.root, "--env", "prod") as server:  # its `sync` leaves nothing for an exact look
            yield idle_row(f"{kind}: idle, with {rows:,} rows", place, server, "under 10%")
            large = place.latencies(server)
        for what, big, little in zip(("a new row", "an update of an old row"), large, small, strict=True):
            result = f"{big / little:.2f}x: {big:.2f} s against {little:.2f} s"
            yield f"{kind}: {what}, {rows:,} rows against {SMALL_ROWS:,}", result, "at most 2x"


def many_streams() -> Iterator[tuple[str, ...]]:
    with site("postgres", 10_000, STREAMS) as place, ours(place.root, "--env", "prod") as server:
        yield idle_row(f"postgres: idle, with {STREAMS} streams", place, server, "under 10%, 4 connections")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["duckdb", "postgres", "streams"])
    parser.add_argument("--rows", type=int, default=10_000_000)
    options, results = parser.parse_args(), []
    for part in options.parts:
        for row in many_streams() if part == "streams" else one_stream(part, options.rows):
            print(*row, sep=" | ", file=sys.stderr)
            results.append(row)
    print(tabulate(results, ["Case", "Result", "Target"], "github"))


if __name__ == "__main__":
    main()
