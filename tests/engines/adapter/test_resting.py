"""Polling must not keep a billed warehouse awake."""

import time
from types import SimpleNamespace as Plain

import dagster as dg
import pytest

from pipelines import load_definitions
from pipelines.assets.instance import open_instance
from pipelines.core.errors import EngineError, UnreachableError
from pipelines.engines.adapter.internals.client import Client
from pipelines.sensors.resting import RestingAssets
from pipelines.sensors.watch import StreamWatch
from tests.support.adapters import shop
from tests.support.samples import TABLE


def test_a_quiet_stream_lets_a_billed_warehouse_sleep(project, open_database, monkeypatch):
    db, now = open_database("dbt-postgres", billed=True), [time.time() // 1800 * 1800 + 1800]
    assert shop(project, db).sync().ok
    watch, engine = StreamWatch(project.workspace, f"db/{db.schema}/orders"), project.workspace.engine("db")
    looks, read = [], engine.signals.read
    monkeypatch.setattr(engine.signals, "read", lambda *a, **k: looks.append(minute) or read(*a, **k))
    monkeypatch.setattr(time, "time", lambda: now[0])
    assert watch.min_interval == 60
    for minute in range(91):
        if minute == 70:
            db.engine.execute(f"INSERT INTO {db.schema}.orders VALUES (2)")
        assert bool(watch.decide(lambda *_: ()).request) == (minute == 90)
        now[0] += 60
    assert looks == [*range(11), 30, 60, 90]


def test_neither_a_failing_model_nor_a_branch_keeps_a_billed_warehouse_awake(
    project, open_database, monkeypatch
):
    db, now = open_database("dbt-postgres", billed=True), [time.time() // 1800 * 1800 + 1800]
    shop(project, db).write({"shop/models/bad.sql": TABLE + "select oops from {{ ref('Mart') }}"}).env = None
    monkeypatch.setenv("PIPELINES_BRANCH", "feature")
    assert not project.sync().ok
    workspace, awake = project.workspace, set()
    watch, client = StreamWatch(workspace, f"db/{db.schema}/orders"), workspace.engine("db").client
    tables, monotonic, start = client.tables, time.monotonic, now[0]
    monkeypatch.setattr(client, "tables", lambda schema: awake.add(minute) or tables(schema))
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + now[0] - start)
    for minute in range(0, 45, 5):
        now[0] = start + 60 * minute
        workspace.names(create=False)  # as the worker does each second
        if watch.decide(lambda *_: ()).request:
            assert not project.sync().ok
            assert "will be tried again" in watch.decide(lambda *_: ()).reason
    assert awake == {0, 5, 10, 30}


def test_a_sensor_rests_only_the_assets_on_a_billed_warehouse(monkeypatch):
    quiet, now = {"billed": 1800, "free": 0}, [0]
    engines = {name: Plain(capabilities=Plain(quiet_seconds=seconds)) for name, seconds in quiet.items()}
    graph = Plain(nodes={name: Plain(engine=name) for name in quiet})
    rest, looks = RestingAssets(Plain(config=Plain(engines=engines), graph=graph), quiet), []
    monkeypatch.setattr(time, "time", lambda: now[0])
    for minute in range(0, 50, 5):
        now[0] = 60 * minute
        rest.note_assets(due := rest.due, requested=["free"])
        assert "free" in due
        looks += [minute] * ("billed" in due)
    assert looks == [0, 5, 10, 30]


def test_sensors_go_on_resting_after_a_restart_until_the_code_changes(project, open_database, monkeypatch):
    db, now = open_database("dbt-postgres", billed=True), [time.time() // 1800 * 1800 + 1800]
    shop(project, db).write({"shop/models/today.sql": TABLE + "select current_date as day"})
    assert project.sync().ok
    awake, asked, start, tables = set(), set(), now[0], Client.tables
    monkeypatch.setattr(Client, "tables", lambda *given: awake.add(minute) or tables(*given))
    monkeypatch.setattr(time, "time", lambda: now[0])
    with open_instance(project.workspace.config) as instance:
        for minute in (0, 10, 15, 30, 35, 40, 41):
            now[0] = start + 60 * minute
            if minute == 40:
                project.write({"shop/models/Mart.sql": TABLE + "select 1 from {{ source('raw', 'orders') }}"})
            repository = load_definitions(project.root, env="prod").get_repository_def()
            assert {"clock", "after_a_fix"} < {sensor.name for sensor in repository.sensor_defs}
            for sensor in repository.sensor_defs:
                context = dg.build_sensor_context(instance=instance, repository_def=repository)
                asked.update([minute] * len(sensor.evaluate_tick(context).run_requests))
    assert (awake, asked) == ({0, 10, 30, 40, 41}, {40, 41})


@pytest.mark.parametrize(
    ("error", "expected"), [(EngineError, [0, 5, 10, 30]), (UnreachableError, [*range(0, 35, 5)])]
)
def test_a_stream_that_is_refused_rests_and_an_outage_does_not(
    project, open_database, monkeypatch, error, expected
):
    db, now = open_database("dbt-postgres", billed=True), [time.time() // 1800 * 1800 + 1800]
    assert shop(project, db).sync().ok
    watch, engine = StreamWatch(project.workspace, f"db/{db.schema}/orders"), project.workspace.engine("db")

    def fail(*_, **__):
        raise error("No.")

    monkeypatch.setattr(engine.signals, "read", fail)
    monkeypatch.setattr(time, "time", lambda: now[0])
    for minute in range(0, 35, 5):
        if minute in expected:
            with pytest.raises(UnreachableError, match="No"):
                watch.decide(lambda *_: ())
        else:
            assert "No." in watch.decide(lambda *_: ()).reason
        now[0] += 300


def test_the_pause_follows_slow_looks_but_not_a_single_one(project, open_database):
    db = open_database("dbt-postgres")
    watch = StreamWatch(shop(project, db).workspace, f"db/{db.schema}/orders")
    assert [watch.pause_after_look(seconds) for seconds in (0.01, 0.5, 2, 0.5, 2)] == [0.25, 0.25, 0.25, 2, 2]
