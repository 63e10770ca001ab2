"""Time windows: a late row beside a full refresh, a backfill beside dbt's, and the UI with many windows.

    python -m benchmarks.windows [duckdb] [postgres] [ui] [--scale 0.1]

It needs PostgreSQL's programs, and starts its own server on loopback.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import yaml
from tabulate import tabulate

from benchmarks.servers import BIN, run
from tests.support import servers
from tests.support.dev_server import DevServer, eventually
from tests.support.project import Project
from tests.support.windows import EVENTS, Windows, day

ROWS_A_DAY = 1_000
TESTS = "models: [{name: daily, columns: [{name: id, data_tests: [unique, not_null]}]}]"
QUERY = f"""
select md5(cast(cast(happened as date) as text) || amount) as id, min(happened) as happened, count(*) as n
from {EVENTS} group by cast(happened as date), amount
"""
ASSET = 'assetNodeOrError(assetKey: {path: ["db", "mart", "daily"]}) { ... on AssetNode { %s } }'
PAGES = {
    "the graph's node": "partitionStats { numMaterialized numPartitions numFailed } staleStatus",
    "the partitions tab": "partitionKeysByDimension { partitionKeys } assetPartitionStatuses { "
    "... on TimePartitionStatuses { ranges { status startKey endKey } } }",
    "its events": "assetMaterializations(limit: 100) { partition timestamp }",
}


def timed(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def new_team(folder, engine, days, size="day"):
    team = Windows(Project(folder), engine)
    team.sql(
        "insert into raw.events "
        f"select n, timestamp '{day(days - 1)}' + n * interval '{86400 / ROWS_A_DAY} s', "
        f"n % 50 from generate_series(0, {(days - 1) * ROWS_A_DAY}) as numbers (n)"
    )
    if engine["type"] == "postgres":
        team.sql("create index on raw.events (happened)")
        team.sql("analyze raw.events")
    team.write({"shop/models/daily.yml": TESTS})
    return team.models(daily=team.microbatch(QUERY, begin=day(days - 1), batch_size=size))


def late_row(team, days):
    """In one process with the project loaded, as the worker has it."""
    team.sync()
    refresh, written = timed(lambda: team.build(full_refresh=True))
    assert len(written["daily"]) == days
    times = []
    for ago in range(days // 2, days // 2 + 5):
        team.add((-ago, ago))
        seconds, written = timed(team.sync)
        assert written == {"daily": [day(ago)]}
        times.append(seconds)
    late = statistics.median(times)
    return f"{late / refresh:.1%} of a full refresh: {late:.2f} s against {refresh:.1f} s"


def backfill(team, days):
    """Whole commands, each on the built table and with its project already parsed."""
    root, engine, start, end = team.project.root, team.engine, day(days), day(0)
    team.project.close()
    target = {**engine, "schema": "mart"} | ({"path": str(root / engine["path"])} if "path" in engine else {})
    (root / "shop/profiles.yml").write_text(yaml.safe_dump({"p": {"target": "t", "outputs": {"t": target}}}))
    dbt = [BIN / "dbt", "--no-send-anonymous-usage-stats"]
    env = ["--env", "prod"] if team.project.env else []
    run(root / "shop", *dbt, "parse", "--profile", "p")
    run(root, BIN / "pipelines", "build", *env, "--from", day(1))
    ours = run(root, BIN / "pipelines", "build", *env, "--from", start, "--to", end)
    stock = run(
        root / "shop", *dbt, "build", "--profile", "p", "--event-time-start", start, "--event-time-end", end
    )
    return f"{ours / stock:.2f}x dbt's time: {ours:.1f} s against {stock:.1f} s"


def ui_seconds(folder, days):
    """A table with hourly windows is adopted, and `dev` is asked what the UI's pages ask."""
    team = new_team(folder, {"type": "duckdb", "path": "db.duckdb"}, days, "hour")
    team.models(daily=team.microbatch(begin=day(days - 1), batch_size="hour"))
    team.sql("create schema mart")
    team.sql("create table mart.daily as from raw.events")
    team.project.close()
    run(folder, BIN / "pipelines", "sync")
    with DevServer(folder) as dev:

        def ask(fields):
            return dev.graphql(f"{{ {ASSET % fields} }}")

        stats = eventually(lambda: ask(PAGES["the graph's node"]))["partitionStats"]
        assert stats["numMaterialized"] >= stats["numPartitions"] - 1 >= (days - 1) * 24
        return {
            page: statistics.median(timed(lambda f=fields: ask(f))[0] for _ in range(3))
            for page, fields in PAGES.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["duckdb", "postgres", "ui"])
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    days, year, years = (round(count * options.scale) for count in (1000, 365, 1096))
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for kind in (part for part in options.parts if part != "ui"):
            with servers.database(kind, folder) as engine:
                engine = {**engine, "threads": 1 if kind == "duckdb" else 4}
                team = new_team(folder / kind, engine, days)
                with closing(team.project):
                    rows.append(
                        [f"{kind}: a late row among {days:,} windows", late_row(team, days), "under 5%"]
                    )
                    rows.append([f"{kind}: a backfill of {year} days", backfill(team, year), "at most 1x"])
        if "ui" in options.parts:
            few, many = ui_seconds(folder / "few", 3), ui_seconds(folder / "many", years)
            for page in PAGES:
                result = f"{many[page]:.2f} s, against {few[page]:.2f} s with 3 days"
                rows.append([f"UI, {years:,} days of hourly windows: {page}", result, "usable"])
    print(tabulate(rows, headers=["Case", "Result", "Target"]))


if __name__ == "__main__":
    main()
