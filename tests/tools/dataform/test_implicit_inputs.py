"""What SQLX reads without `ref()`."""

import time

from tests.support.samples import names
from tests.tools.dataform.team import on

TABLE = 'config { type: "table" }\n'


@on("duckdb", "postgres")
def test_tables_functions_and_the_clock_are_inputs(team, monkeypatch):
    def function(factor):
        return f"CREATE OR REPLACE FUNCTION out.scaled(x INT64) AS (x * {factor})"

    def later(seconds):
        monkeypatch.setattr(
            "pipelines.state.implicit.time", type("Clock", (), {"time": lambda: time.time() + seconds})
        )

    def synced():
        report = team.sync()
        assert report.ok, report.failed
        return names(report.built)

    team.events((1, 1, 10)).engine.execute("CREATE TABLE raw.rates AS SELECT 1 AS rate")
    team.configure('clock_interval = "10m"').define(
        a_total=TABLE + "SELECT SUM(amount) AS total FROM `acme-data.out.orders`",
        a_scaled=TABLE + "SELECT out.scaled(rate) AS rate FROM raw.rates",
        orders=TABLE + 'SELECT amount, CURRENT_TIMESTAMP() AS loaded FROM ${ref("events")}',
        past=TABLE + "SELECT rate FROM raw.rates WHERE TIMESTAMP_SECONDS(rate) < CURRENT_TIMESTAMP()",
        eager='config { type: "table", tags: ["clock_interval:1m"] }\n'
        "SELECT CURRENT_TIMESTAMP() > t AS past FROM (SELECT TIMESTAMP_SECONDS(1) AS t)",
        z_function=function(2),
    )
    synced()
    assert (team.rows("a_total"), synced()) == ([(10,)], [])
    team.events((1, 1, 10), (2, 1, 5)).engine.execute("UPDATE raw.rates SET rate = 2")
    assert synced() == ["a_scaled", "a_total", "orders", "past"]
    team.define(z_function=function(3))
    assert synced() == ["a_scaled", "z_function"]
    assert (team.rows("a_total"), team.rows("a_scaled")) == ([(15,)], [(6,)])
    later(100)
    assert synced() == ["eager"]
    later(700)
    assert synced() == ["eager", "past"]
