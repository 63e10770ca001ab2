"""Time windows on the emulator, and for a dbt-bigquery project on DuckDB."""

import json
import re
from datetime import UTC, datetime

import pytest
from google.cloud import bigquery

from pipelines.core.graph import Relation
from pipelines.core.windows import DAY, SliceQuery, Windowing
from pipelines.engines.bigquery import changed_partitions
from pipelines.engines.bigquery.builds import Builds
from pipelines.engines.bigquery.partitions import Partitions, Stored
from pipelines.state.recorder import Recorder
from pipelines.state.window_inputs import TimedTable
from tests.support.windows import EVENTS, IN_WINDOW, NOT_NULL, Windows, config, day, each, sqlx

BY_DAY = {"partition_by": {"field": "happened", "data_type": "timestamp", "granularity": "day"}}
SHORT = {"begin": day(3), "lookback": 0}
OPT_IN = {"meta": {"pipelines_window": "day"}, **SHORT}
TAGS = [f"window_begin:{day(3)}", "window_lookback:0"]
EVERY = [day(ago) for ago in (3, 2, 1, 0)]
TABLE, COLUMNS = Relation("d", "events"), {"id": "INT64", "happened": "TIMESTAMP"}


@pytest.fixture(autouse=True)
def listings_never_lag(monkeypatch):
    monkeypatch.setattr(changed_partitions, "_SECONDS_IF_CHANGED", 0)


def partition(engine, table, columns, unit="DAY", field="happened", **options):
    made = bigquery.Table(
        engine.catalog.reference(table), [bigquery.SchemaField(*c) for c in columns.items()]
    )
    layout = {"timePartitioning": {"type": unit, "field": field}, **options}
    engine.drop(table)
    engine.catalog.create(bigquery.Table.from_api_repr(made.to_api_repr() | layout))


def queries(proxy, pattern):
    texts = (job["configuration"].get("query", {}).get("query", "") for job in proxy.jobs())
    return [text for text in texts if re.search(pattern, text)]


@pytest.fixture
def team(project, settings):
    made = Windows(project, settings)
    partition(project.workspace.engine("db"), Relation("raw", "events"), {**COLUMNS, "amount": "INT64"})
    return made


def test_a_late_row_and_a_backfill_replace_their_windows_with_no_scan_of_the_input(team, proxy):
    after = "\npost_operations { INSERT INTO raw.log VALUES (window_start) }"
    team.sql("create table raw.log (start timestamp)")
    team.models(
        staged=f"{{{{ config(event_time='seen') }}}} select id, happened as seen from {EVENTS}",
        daily=team.microbatch("select id, seen as happened from {{ ref('staged') }}", **BY_DAY, **SHORT),
        opted=config(**OPT_IN, full_refresh=True) + f"select * from {EVENTS} {IN_WINDOW}",
    ).with_sqlx(sqlx=sqlx("SELECT * FROM ${ref('events')}", "TIMESTAMP", TAGS) + after)
    models = ("daily", "opted", "sqlx")
    team.add((1, 3), (2, 2), (3, 1))
    team.sql("insert into raw.events values (9, null, 1)")
    assert team.sync() == each(EVERY, *models)
    assert any("1 of the rows in db/raw/events have no time" in line for line in team.lines)
    assert team.ids("opted") == [1, 2, 3]
    team.models(opted=config(**OPT_IN, unique_key="id") + f"select * from {EVENTS} {IN_WINDOW}")

    team.add((4, 2))
    team.sql("delete from raw.events where id = 1")
    assert team.sync() == {**each([day(2)], *models), "opted": [day(2), day(0)]}
    assert [team.ids(model) for model in models] == [[1, 2, 3, 4]] * 3
    assert [team.flags(model)["shrunk"] for model in models] == [[day(3)]] * 3
    assert team.build(day(3), day(2)) == each([day(3)], *models)
    assert [team.ids(model) for model in models] == [[2, 3, 4]] * 3
    assert sorted(f"{start:%F}" for (start,) in team.sql("select * from raw.log")) == sorted(
        EVERY + EVERY[:2]
    )
    assert not queries(proxy, "FROM .* AS hashed")
    assert team.project.workspace.engine("db").tables("mart").keys() == {"staged", *models}


@pytest.mark.parametrize("tool", ["dbt", "sqlx"])
def test_a_window_that_fails_its_check_is_held_back(team, tool):
    if tool == "sqlx":
        checked = 'config { assertions: {nonNull: ["amount"]}, uniqueKey: ["id"],'
        team.with_sqlx(
            daily=sqlx("SELECT * FROM ${ref('events')}", "TIMESTAMP", TAGS).replace("config {", checked)
        )
    else:
        team.write({"shop/models/daily.yml": NOT_NULL})
        team.models(daily=team.microbatch(**BY_DAY, **SHORT))
    team.add((1, 3, "null"), (2, 2), (3, 1))
    assert team.sync(ok=False) == {"daily": EVERY[1:]}
    assert (team.ids("daily"), team.flags("daily")) == ([2, 3], {"failed": [day(3)]})
    team.sql("update raw.events set amount = 1, id = id + 10 where id < 3")
    assert team.sync() == {"daily": EVERY[:2]}
    assert team.ids("daily") == [3, 11, 12]
    team.sql("delete from raw.events where id = 11")
    assert (team.build(day(3), day(2)), team.ids("daily")) == ({"daily": [day(3)]}, [3, 12])


def test_a_run_that_dies_before_its_record_is_waited_for_and_doubles_nothing(team, monkeypatch):
    team.engine["threads"] = 1
    team.with_sqlx(daily=sqlx("SELECT * FROM ${ref('events')}", "TIMESTAMP", TAGS)).add((1, 3), (2, 2))
    write, ended_jobs, waited = Recorder.write, Builds._ended_jobs, []

    def die_at_the_second_window(self, records, parts=None):
        if records and any(parts.values() if parts else ()) and 2 in team.ids("daily"):
            raise KeyboardInterrupt
        write(self, records, parts)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "write", die_at_the_second_window)
        team.sync()
    monkeypatch.setattr(Builds, "_ended_jobs", lambda *given: waited.extend(ended_jobs(*given)) or waited)
    assert team.sync() == {"daily": EVERY[1:]}
    assert team.ids("daily") == [1, 2]
    assert any(job.query.startswith("MERGE") for job in waited)


def test_an_input_that_is_rebuilt_whole_is_scanned_only_where_it_was_written(team, proxy, monkeypatch):
    whole = config(materialized="table", **BY_DAY)
    team.models(
        staged=f"{whole} select * from {EVENTS}",
        daily=team.microbatch(
            "select s.* from {{ ref('staged') }} s, {{ source('raw', 'rates') }}", **BY_DAY, **SHORT
        ),
    ).add((1, 3), (2, 2))
    listed = Partitions.listed

    def as_old_as_the_table(self):
        listing, now = listed(self)
        return {name: each._replace(modified=self.table.modified) for name, each in listing.items()}, now

    monkeypatch.setattr(Partitions, "listed", as_old_as_the_table)
    team.sync()
    team.sql("update raw.events set amount = 5 where id = 2")
    assert team.sync() == {"daily": [day(2)]}
    team.sql("update raw.rates set rate = 2 where true")
    proxy.requests.clear()
    assert team.sync() == {"daily": [day(0)]}
    assert not queries(proxy, "AS hashed")


def test_an_adopted_table_is_not_scanned_and_plan_prices_a_backfill(team, proxy):
    team.add((1, 3), (2, 2))
    team.sql("create schema mart")
    partition(team.project.workspace.engine("db"), Relation("mart", "daily"), {**COLUMNS, "amount": "INT64"})
    team.sql("insert into mart.daily select * from raw.events")
    team.models(daily=team.microbatch(**BY_DAY, **SHORT))
    assert team.sync() == {"daily": [day(0)]}
    assert not queries(proxy, "AS slot")
    team.with_sqlx(sqlx=sqlx("SELECT * FROM ${ref('events')}", "TIMESTAMP", TAGS))
    proxy.requests.clear()
    planned = team.project.json("plan", "--from", day(3), "--to", day(1))
    assert re.findall(r'"bytes": (\d+)', json.dumps(planned)) == ["32", "32"]
    for start in EVERY[:2]:
        assert len(queries(proxy, rf">= (TIMESTAMP )?'{start} 00")) == 2
    assert not queries(proxy, ">= window_start")


class Looks:
    """d.events has the ids 1 to 3, on those days of March."""

    def __init__(self, engine, proxy, unit="DAY", **options):
        self.engine, self.proxy = engine, proxy
        partition(engine, TABLE, COLUMNS, unit, **options)
        self.add(1, 2, 3)

    def add(self, *days):
        rows = ", ".join(f"({n}, '2024-03-{n:02} 12:00:00')" for n in days)
        self.engine.execute(f"INSERT INTO d.events VALUES {rows}")

    def start(self, source=TABLE, zone="UTC", time="happened", columns=COLUMNS):
        self.source, self.columns = source, columns
        self.windowing = Windowing("happened", "day", datetime(2024, 3, 1), zone=zone)
        self.table = TimedTable(self.engine, self.windowing, (f"`{time}`", "timestamp"))
        self.seen = {}
        return self.look()

    def look(self):
        """The rows in each day whose signal has changed."""
        self.proxy.requests.clear()
        before, numbers = self.seen, self.windowing.until(datetime(2024, 4, 9))
        self.seen = self.table.sums(self.source, self.columns, numbers)
        self.scans = queries(self.proxy, "AS hashed")
        changed = (n for n in numbers if before.get(n) != self.seen.get(n))
        return {self.windowing.start(n).day: self.seen.get(n, [0])[0] for n in changed}


@pytest.mark.parametrize(
    ("unit", "zone", "scanned"),
    [
        ("HOUR", "Europe/Paris", None),
        ("MONTH", "UTC", "03-01.*04-01"),
        ("DAY", "Europe/Paris", "03-02.*03-04"),
    ],
)
def test_partitions_that_span_windows_are_scanned_once_they_change(engine, proxy, unit, zone, scanned):
    looks = Looks(engine, proxy, unit, requirePartitionFilter=True)
    assert looks.start(zone=zone) == {1: 1, 2: 1, 3: 1}
    assert (looks.look(), looks.scans) == ({}, [])
    looks.add(2)
    assert looks.look() == {2: 2}
    assert [bool(re.search(scanned, scan)) for scan in looks.scans] == [True] * bool(scanned)


def test_streamed_rows_touch_only_their_window_and_expired_partitions_are_gone(engine, proxy, monkeypatch):
    looks = Looks(engine, proxy)
    looks.start()
    listing = Partitions.of(engine, TABLE).listed()
    with monkeypatch.context() as patch:
        patch.setattr(Partitions, "listed", lambda self: listing)
        proxy.edit_reply(
            "GET .*/tables/events", lambda table: table.update(streamingBuffer={"estimatedRows": "1"})
        )
        assert looks.look() == {}
        looks.add(1, 5)
        assert looks.look() == {1: 2, 5: 1}
        proxy.rules.clear()
    assert looks.look() == {1: 2, 5: 1}

    lifetime = datetime.now(UTC) - datetime(2024, 3, 2, 12, tzinfo=UTC)
    expiry = {"expirationMs": str(int(lifetime.total_seconds() * 1000))}
    listing = Partitions.of(engine, TABLE).listed()
    monkeypatch.setattr(Partitions, "listed", lambda self: listing)
    engine.execute("DELETE FROM d.events WHERE id = 1")
    proxy.edit_reply("GET .*/tables/events", lambda table: table["timePartitioning"].update(expiry))
    assert (looks.look(), looks.scans) == ({1: 0}, [])


def test_a_view_is_followed_to_its_partitions_only_where_that_is_safe(engine, proxy):
    looks, view = Looks(engine, proxy), Relation("d", "v")

    def listed(sql):
        engine.execute(f"CREATE OR REPLACE VIEW d.v AS {sql}")
        return engine.signals.listed_slices(view, SliceQuery("`seen`", DAY, {"n": "INT64", "seen": ""}, ""))

    staging = "WITH s AS (SELECT * FROM d.events), r AS (SELECT {} FROM s AS e) SELECT * FROM r"
    plain = listed(staging.format("id AS n, DATE(e.happened) AS seen"))
    assert ([each.rows for each in plain.slices], plain.is_filtered) == ([1, 1, 1], False)
    assert set(listed(staging.format("id AS n, DATE(e.happened) AS seen, 1 AS more")).slices) == set(
        plain.slices
    )
    assert not set(listed(staging.format("id + 1 AS n, DATE(e.happened) AS seen")).slices) & set(plain.slices)
    for sql in (
        "SELECT id AS n, TIMESTAMP_ADD(happened, INTERVAL 1 DAY) AS seen FROM d.events",
        "SELECT id AS n, DATE(happened, 'Asia/Tokyo') AS seen FROM d.events",
        "SELECT SUM(id) OVER () AS n, happened AS seen FROM d.events",
        "SELECT t.id AS n, happened AS seen FROM d.events JOIN d.t ON TRUE",
        "SELECT id AS n, happened AS seen FROM d.events WHERE id IN (SELECT id FROM d.t)",
        "SELECT id AS n, happened AS seen FROM d.events UNION ALL SELECT 1, NULL",
        "SELECT id AS n, happened AS seen FROM d.events LIMIT 1",
        "SELECT id AS n, happened AS seen FROM (SELECT * FROM d.events) AS e, UNNEST([1, 2])",
        "SELECT * REPLACE (TIMESTAMP '2024-01-01' AS seen) FROM (SELECT happened AS seen FROM d.events)",
    ):
        assert listed(sql) is None, sql

    assert listed("SELECT id, happened AS seen FROM d.events WHERE id != 3").is_filtered
    assert looks.start(view, time="seen", columns={"id": "INT64"}) == {1: 1, 2: 1}
    looks.add(2, 3)
    assert looks.look() == {2: 2}
    assert ["03-01" in scan for scan in looks.scans] == [False]


def test_date_shards_and_ingestion_time_need_no_scan(engine, proxy, monkeypatch):
    looks = Looks(engine, proxy)
    for name in ("20240301", "20240302", "intraday_20240303"):
        engine.execute(f"CREATE TABLE d.hits_{name} AS SELECT 1 AS id")
    query = SliceQuery("parse_date('%Y%m%d', _table_suffix)", DAY, {}, "")
    before = set(engine.signals.listed_slices(Relation("d", "hits_*"), query).slices)
    engine.execute("INSERT INTO d.hits_20240302 VALUES (2)")
    [changed] = set(engine.signals.listed_slices(Relation("d", "hits_*"), query).slices) - before
    assert (len(before), datetime.fromtimestamp(changed.start, UTC).day, changed.rows) == (2, 2, 2)

    now = datetime.now(UTC)
    proxy.edit_reply("GET .*/tables/events", lambda table: table["timePartitioning"].pop("field"))
    monkeypatch.setattr(Partitions, "listed", lambda self: ({"20240307": Stored(3, 9, now)}, now))
    assert engine.signals.columns_of(TABLE)["_PARTITIONTIME"] == "TIMESTAMP"
    assert (looks.start(time="_PARTITIONTIME"), looks.scans) == ({7: 3}, [])


def test_only_a_lack_of_rights_changes_how_an_input_is_followed(engine, proxy):
    looks = Looks(engine, proxy)
    proxy.refuse("POST .*PARTITIONS", 400, reason="invalid", message="Try again")
    with pytest.raises(Exception, match="Try again"):
        looks.start()
    proxy.refuse("POST .*PARTITIONS", 403, reason="accessDenied", message="Access Denied: Table")
    assert (looks.start(), len(looks.scans)) == ({1: 1, 2: 1, 3: 1}, 1)
    engine.execute("CREATE VIEW d.v AS SELECT * FROM d.events")
    assert engine.signals.can_slice(Relation("d", "v"), "`happened`", COLUMNS)
    proxy.refuse(
        "POST .*dryRun", 400, reason="invalid", message="Cannot query without a filter over column(s)"
    )
    assert not engine.signals.can_slice(Relation("d", "v"), "`happened`", COLUMNS)


@pytest.mark.parametrize("kind", ["DATE", "DATETIME", "TIMESTAMP"])
def test_a_windows_filter_suits_each_type_in_any_zone(engine, kind):
    windowing = Windowing("v", "day", datetime(2024, 3, 31), zone="Europe/London")
    window = windowing.window(windowing.number_at(windowing.begin))
    rows = f"(SELECT CAST(DATETIME '2024-03-31 23:30:00' AS {kind}) AS v)"
    typed, untyped = (window.condition("v", "bigquery", each) for each in (kind, ""))
    both = f"{typed} AS typed, {untyped} AS untyped"
    assert set(engine.query(f"SELECT {both} FROM {rows}")[0].values()) == {kind != "TIMESTAMP"}


def test_windows_of_a_translated_project(project):
    team = Windows(project, {"type": "duckdb", "path": "db.duckdb"}, "timestamptz")
    team.config["env"] = {"prod": {"engines": {"db": {"type": "bigquery", "project": "acme"}}}}
    bounds = (
        "happened >= '{{ model.batch.event_time_start }}' and happened < '{{ model.batch.event_time_end }}'"
    )
    days = (
        f"select id, date(happened, 'Europe/Paris') as day from {EVENTS} "
        f"{{% if model.batch %}} where {bounds} {{% endif %}}"
    )
    paris = {"meta": {"pipelines_window": "day", "pipelines_time_zone": "Europe/Paris"}, "event_time": "day"}
    copied = {"partition_by": {**BY_DAY["partition_by"], "copy_partitions": True}}
    team.models(
        daily=team.microbatch(**BY_DAY, **SHORT),
        copied=team.microbatch(**copied, **SHORT),
        opted=config(**paris, **SHORT) + days,
        yearly=config(
            **OPT_IN,
            incremental_strategy="insert_overwrite",
            partition_by={**BY_DAY["partition_by"], "granularity": "year"},
        )
        + f"select * from {EVENTS} {IN_WINDOW}",
    ).add((1, 3), (2, 2), (3, 1))
    models = ("daily", "copied", "opted", "yearly")
    team.sync()
    team.add((4, 2))
    team.sql("delete from raw.events where id = 1")
    assert team.sync() == each([day(2)], *models)
    assert [team.ids(model) for model in models] == [[1, 2, 3, 4]] * 4
    assert team.build(day(3), day(2)) == each([day(3)], *models)
    assert [team.ids(model) for model in models] == [[2, 3, 4]] * 4


def test_an_update_that_the_listing_shows_late_is_built_with_no_further_write(team, monkeypatch):
    team.models(daily=team.microbatch(**BY_DAY, begin=day(1), lookback=0)).add((1, 1))
    team.sync()
    listed = Partitions.of(team.project.workspace.engine("db"), Relation("raw", "events")).listed()[0]
    team.sql("update raw.events set amount = 5 where id = 1")
    with monkeypatch.context() as patch:
        patch.setattr(Partitions, "listed", lambda self: (listed, datetime.now(UTC)))
        assert team.sync() == {}
    assert team.sync() == {"daily": [day(1)]}
