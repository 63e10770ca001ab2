"""A team's day on an adapter's engine: production, a branch, CI, sensors and transfers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from threading import Barrier

import dagster as dg
import pytest

from pipelines.core import turns
from pipelines.core.errors import EngineError, UnreachableError
from pipelines.core.footprint import Footprint
from pipelines.core.graph import Relation
from pipelines.core.windows import SliceQuery, Window
from pipelines.resources import AdapterResource
from pipelines.sensors.watch import StreamWatch
from pipelines.tools.transfer.bulk import BATCH_BYTES
from tests.support.adapters import shop
from tests.support.servers import free_port, open_engine
from tests.support.shop import command

SPARK = pytest.param("spark", marks=pytest.mark.xdist_group("spark"))


@pytest.mark.parametrize("engine_type", ["dbt-postgres", "snowflake", SPARK])
def test_production_follows_its_stream_and_a_branch_cannot_touch_it(
    project, open_database, engine_type, monkeypatch
):
    db = open_database(engine_type)
    engine, mart = db.engine, Relation(f"{db.schema}_out", "Mart")
    assert shop(project, db).sync().ok
    watch = StreamWatch(project.workspace, f"db/{db.schema}/orders")
    assert not watch.decide(lambda *_: ()).request
    engine.execute(f"INSERT INTO {db.schema}.orders VALUES (2)")
    assert watch.decide(lambda *_: ()).request
    assert list(project.sync().built) == [f"db/{db.schema}_out/Mart"]
    assert engine.query(f"SELECT n FROM {engine.render(mart)}") == [{"n": 2}]

    before, project.env = engine.schemas(), None
    monkeypatch.setenv("PIPELINES_BRANCH", "feature")
    hooked = f"{{{{ config(pre_hook='drop table {db.schema}.orders') }}}} select 1 as n"
    report = project.write({"shop/models/hooked.sql": hooked}).sync()
    assert list(report.built) == [f"db/{db.schema}_out/Mart"]
    assert "Refused on a branch" in report.failed[f"db/{db.schema}_out/hooked"]
    assert engine.tables(db.schema) == {"orders": "table"}
    assert engine.kind(mart._replace(schema=f"feature_{mart.schema}")) == "table"
    assert command(project, "clean", "--yes").exit_code == 0
    assert engine.schemas() == before
    engine.drop_schema("pipelines_state")


@pytest.mark.parametrize("engine_type", ["dbt-postgres", "snowflake", SPARK])
def test_a_late_row_changes_the_signal_of_its_own_window(open_database, engine_type):
    db, days = open_database(engine_type), [datetime(2024, 1, day, 23, 30, tzinfo=UTC) for day in (1, 2)]
    naive = [day.replace(tzinfo=None) for day in days]
    table = db.put("events", {"id": [1, 2], "zoned": days, "naive": naive})
    columns, window = db.engine.columns(table), Window(days[0] - timedelta(1), days[1] + timedelta(1))

    def slices(column):
        query = SliceQuery(column, 3600, columns, window.condition(column))
        return sorted(db.engine.signals.slices(table, query))

    before = slices("zoned")
    assert [piece.start for piece in before] == [day.timestamp() - 1800 for day in days]
    db.engine.execute(
        f"INSERT INTO {db.schema}.events SELECT 3, zoned, naive FROM {db.schema}.events WHERE id = 1"
    )
    late, same = slices("naive")
    assert (late.start, late.rows, same) == (before[0].start, 2, before[1])


@pytest.mark.xdist_group("spark")
def test_a_spark_session_that_only_lists_is_replaced_now_and_then(open_database, monkeypatch):
    monkeypatch.setattr("pipelines.engines.adapter.internals.client._MOST_USES", 2)
    client, handles = open_database("spark").engine.client, []
    for _ in range(4):
        with client.session():
            client.schemas(None)
            handles.append(client.adapter.connections.get_thread_connection().handle)
    assert [handles.index(handle) for handle in handles] == [0, 0, 2, 2]


def test_the_engine_works_while_a_dbt_project_keeps_its_turn_and_leaves_dbts_globals(open_database):
    from dbt.adapters.base.impl import DEFAULT_BASE_BEHAVIOR_FLAGS
    from dbt.adapters.factory import FACTORY

    def state():
        return [*DEFAULT_BASE_BEHAVIOR_FLAGS], {**FACTORY.adapters}, {**FACTORY.plugins}

    before, db = state(), open_database("snowflake")
    with ThreadPoolExecutor(1) as pool, turns.opened(nullcontext, Footprint(takes=frozenset(["dbt"]))):
        pool.submit(db.engine.claims.take, db.schema, ["a"]).result(60).release()
    assert state() == before


def test_on_snowflake_a_table_is_judged_by_its_metadata_and_a_view_by_its_rows(open_database, monkeypatch):
    db = open_database("snowflake")
    engine, table, view = db.engine, db.put("orders", {"id": [1]}), Relation(db.schema, "shown")
    engine.execute(
        f'CREATE VIEW {db.schema}.shown AS SELECT id, id AS "lower", id AS "Mixed" FROM {db.schema}.orders'
    )
    assert db.read(view).to_pylist() == [{"id": 1, "lower": 1, "Mixed": 1}]
    assert engine.kinds([shouted := Relation(db.schema.upper(), "ORDERS")]) == {shouted: "table"}

    assert engine.client.last_modified(engine.stored(table)).year == 1970  # fakesnow keeps no such time
    monkeypatch.setattr(engine.client, "last_modified", lambda table: moment)
    moment = datetime(2024, 1, 1, tzinfo=UTC)
    first = [engine.signals.read(each) for each in (table, view)]
    engine.execute(f"INSERT INTO {db.schema}.orders VALUES (2)")
    assert [engine.signals.read(each) == was for each, was in zip((table, view), first, strict=True)] == [
        True,
        False,
    ]
    moment = datetime(2024, 1, 1, 0, 0, 0, 1000, UTC)
    assert engine.signals.read(table) != first[0]


def test_listing_many_schemas_again_opens_no_connection(open_database, monkeypatch):
    engine = open_engine({**open_database("dbt-postgres").table, "threads": 6})
    adapter, together, sessions = engine.client.adapter, Barrier(6), set()

    def listing(schema):
        sessions.add(engine.query("SELECT pg_backend_pid() AS pid")[0]["pid"])
        together.wait(30)
        return []

    monkeypatch.setattr(adapter, "list_relations_without_caching", listing)
    for _ in range(2):
        engine.kinds([Relation(schema, "t") for schema in "abcdef"])
    engine.close()
    assert len(sessions) == 6


def test_a_source_is_read_a_part_at_a_time(open_database):
    db = open_database("dbt-postgres")
    bulk, table = db.bulk, db.put("wide", {"id": [0], "note": [""]})
    db.engine.execute(
        f"INSERT INTO {db.schema}.wide SELECT n, repeat('x', 100000) FROM generate_series(1, 999) n"
    )
    # A driver that fetched the whole result would meet the last row's error before giving the first.
    sql = f"SELECT id + 0 / (999 - id) AS id, note FROM {db.schema}.wide"
    sizes, schema = [], bulk.schema(table)
    with pytest.raises(EngineError, match="division by zero"):
        sizes.extend(batch.nbytes for batch in bulk.read(sql, schema))
    assert sum(sizes) > 90_000_000 and max(sizes) < BATCH_BYTES


def test_the_resource_runs_statements_and_an_absent_server_is_unreachable(open_database, monkeypatch):
    profile = dict(open_database("dbt-postgres").table)
    monkeypatch.setenv("LOGIN", profile.pop("password"))

    @dg.asset
    def answer(lake: AdapterResource):
        assert lake.execute("CREATE TABLE t AS SELECT :n::int AS n", {"n": 6}) == {"rows_affected": 1}
        return lake.query("SELECT n * :m AS n FROM t", {"m": 7})

    lake = AdapterResource(
        type=profile.pop("type"), profile=profile, secrets={"password": dg.EnvVar("LOGIN")}
    )
    assert dg.materialize([answer], resources={"lake": lake}).output_for_node("answer") == [{"n": 42}]
    absent = {**profile, "type": "dbt-postgres", "password": "none", "port": free_port(), "retries": 0}
    with pytest.raises(UnreachableError, match="Engine 'db' cannot be reached"):
        open_engine(absent).schemas()
