"""A worker's run starts from what the worker saw, which may no longer hold."""

from dataclasses import replace

import pytest

from pipelines.execution.executor import Execution
from pipelines.sensors.watch import StreamWatch
from tests.support.adapters import shop
from tests.support.samples import TABLE

LOG = "{{ config(materialized='incremental') }} select count(*) as n from {{ source('raw', 'orders') }}"
JUST_NOW = {"seen_at": float("inf")}


class Worker:
    def __init__(self, project, db):
        self.project, self.db, self.workspace = project, db, project.workspace
        assert project.sync().ok
        self.watch = StreamWatch(self.workspace, f"db/{db.schema}/orders")
        assert not self.decide().request

    def insert(self):
        self.db.engine.execute(f"INSERT INTO {self.db.schema}.orders VALUES (2)")

    def decide(self):
        return self.watch.decide(lambda *_: ())

    def run(self, decision, **changes):
        forecast = replace(decision.forecast, **changes)
        report = Execution(self.workspace, decision.request, is_warm=True, forecast=forecast).run()
        assert report.ok
        return sorted(key.rpartition("/")[2] for key in report.built)

    def counts(self, table):
        return sorted(
            row["n"] for row in self.db.engine.query(f'SELECT n FROM {self.db.schema}_out."{table}"')
        )


@pytest.fixture
def db(open_database):
    return open_database("dbt-postgres")


def test_an_event_costs_one_scan_before_the_build_and_one_after(project, db, monkeypatch):
    worker = Worker(shop(project, db), db)
    signals, scans = worker.workspace.engine("db").signals, []
    read = signals.read
    monkeypatch.setattr(signals, "read", lambda *a, **k: scans.append(worker.counts("Mart")) or read(*a, **k))
    worker.insert()
    assert worker.run(worker.decide(), **JUST_NOW) == ["Mart"]
    assert scans == [[1], [2]]


def test_a_row_that_arrives_after_the_forecast_is_neither_missed_nor_appended_again(project, db):
    worker = Worker(shop(project, db).write({"shop/models/log.sql": LOG}), db)
    worker.insert()
    decision = worker.decide()
    worker.insert()
    assert worker.run(decision, **JUST_NOW) == ["Mart", "log"]
    assert worker.run(worker.decide()) == ["Mart"]
    assert not worker.decide().request
    assert (worker.counts("Mart"), worker.counts("log")) == ([3], [1, 3])


def test_an_old_forecast_is_not_recorded_as_what_a_table_read(project, db):
    worker = Worker(shop(project, db), db)
    worker.insert()
    decision = worker.decide()
    worker.insert()
    assert worker.run(decision, seen_at=decision.forecast.seen_at - 1) == ["Mart"]
    assert not worker.decide().request


@pytest.mark.parametrize("after", ["the watch's scan", "the forecast", "the run's first look"])
def test_a_run_that_comes_and_goes_after_a_look_is_not_repeated(project, db, monkeypatch, after):
    log = "{{ config(materialized='incremental') }} select n from {{ ref('Mart') }}"
    worker = Worker(shop(project, db).write({"shop/models/log.sql": log}), db)
    signals = worker.workspace.engine("db").signals

    def other_run():
        worker.insert()
        assert project.sync().built

    def overtaken(*arguments, read=signals.read, **options):
        signal = read(*arguments, **options)
        monkeypatch.setattr(signals, "read", read)
        other_run()
        return signal

    worker.insert()
    if after == "the watch's scan":
        monkeypatch.setattr(signals, "read", overtaken)
        if (decision := worker.decide()).request:
            worker.run(decision, **JUST_NOW)
    elif after == "the forecast":
        decision = worker.decide()
        other_run()
        worker.run(decision, **JUST_NOW)
    else:
        request = worker.decide().request
        monkeypatch.setattr(signals, "read", overtaken)
        Execution(worker.workspace, request).run()
    assert worker.counts("log") == [1, 3]


def test_a_step_that_the_forecast_lacks_is_claimed_too(project, db, monkeypatch):
    below = {"shop/models/below.sql": TABLE + "select n from {{ ref('Mart') }}"}
    worker = Worker(shop(project, db).write(below), db)
    claims, claimed = worker.workspace.engine("db").claims, []
    take = claims.take
    monkeypatch.setattr(
        claims, "take", lambda schema, names: claimed.append(len(names)) or take(schema, names)
    )
    worker.insert()
    assert worker.run(worker.decide(), steps={f"db/{db.schema}_out/Mart"}) == ["Mart", "below"]
    assert (claimed, worker.counts("below")) == ([1, 2], [2])
