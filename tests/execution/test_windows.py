"""Which windows are built, on DuckDB and PostgreSQL."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from pipelines.core import windows
from pipelines.core.errors import Cancelled, UsageError
from pipelines.core.report import Listener
from pipelines.core.requests import backfill_request, build_request
from pipelines.execution.executor import Execution
from pipelines.tools.dataform.translated import TranslatedBackend
from tests.support import servers
from tests.support.windows import DAYS, EVENTS, IN_WINDOW, NOT_NULL, SOURCES, Windows, config, day, each, sqlx

EVERY = [day(ago) for ago in range(DAYS, -1, -1)]
OPT_IN = {"meta": {"pipelines_window": "day"}}


@pytest.fixture(params=["duckdb", "postgres"])
def engine(request, tmp_path):
    with servers.database(request.param, tmp_path) as table:
        yield {**table, "threads": 3}


@pytest.fixture
def team(project, engine):
    return Windows(project, engine)


@pytest.fixture
def local(project):
    return Windows(project, {"type": "duckdb", "path": "db.duckdb"})


def test_a_change_rebuilds_only_its_own_window_and_history_is_kept(team):
    models = ("daily", "below", "opted", "sqlx")
    team.models(
        staged=f"{{{{ config(materialized='table', event_time='happened') }}}} select * from {EVENTS}",
        daily=team.microbatch("select * from {{ ref('staged') }}"),
        below=team.microbatch("select * from {{ ref('daily') }}"),
        opted=config(**OPT_IN) + f"select * from {EVENTS} {IN_WINDOW}",
    ).with_sqlx(sqlx=sqlx("SELECT * FROM ${ref('events')}"))
    team.add((1, 6), (2, 5), (3, 4), (4, 4), (5, 0), (99, 30), (98, -3))
    team.sql("insert into raw.events values (97, null, 1)")
    assert team.sync() == each(EVERY, *models)
    assert any("1 of the rows in db/raw/events have no time" in line for line in team.lines)
    assert team.sync() == {}

    team.add((6, 5))
    team.sql("update raw.events set amount = 7 where id = 3")
    assert team.sync() == each([day(5), day(4)], *models)
    for model in models:
        assert team.sql(f"select id, amount from mart.{model} order by id") == [
            (1, 1),
            (2, 1),
            (3, 7),
            (4, 1),
            (5, 1),
            (6, 1),
        ]

    team.sql("delete from raw.events where id in (1, 4)")
    team.sql("alter table raw.events add column note text")
    assert team.sync() == {}
    assert team.flags("daily") == team.flags("sqlx") == {"shrunk": [day(6), day(4)]}
    assert [team.ids(model) for model in models] == [[1, 2, 3, 4, 5, 6]] * 4
    assert team.sync() == {}

    assert team.build(day(4), day(3)) == each([day(4)], *models)
    assert [team.ids(model) for model in models] == [[1, 2, 3, 5, 6]] * 4
    assert team.flags("daily") == {"shrunk": [day(6)]}
    assert team.sync() == {}


def test_code_and_inputs_with_no_time_rebuild_only_the_lookback(local):
    query = f"select e.*, rate from {EVENTS} as e, {{{{ source('raw', 'rates') }}}}"
    local.models(daily=local.microbatch(query, lookback=2)).add((1, 5), (2, 1))
    local.sync()
    local.sql("update raw.rates set rate = 2")
    assert local.sync() == {"daily": EVERY[-3:]}
    assert local.flags("daily") == {"older input": EVERY[:-3]}
    local.models(daily=local.microbatch(query.replace(" rate ", " rate * 10 as rate "), lookback=2))
    assert local.sync() == {"daily": EVERY[-3:]}
    assert local.flags("daily") == {"older code": EVERY[:-3]}
    assert local.sql("select rate from mart.daily order by id") == [(1,), (20,)]
    assert local.build() == {"daily": EVERY[-3:]}
    local.sql("delete from raw.events")
    assert local.sync() == {"daily": [day(1)]}
    assert local.ids("daily") == [1]
    assert local.build(full_refresh=True) == {"daily": EVERY}
    assert (local.ids("daily"), local.flags("daily")) == ([], {})


def test_a_window_that_fails_its_check_leaves_the_others_alone(team):
    tests = NOT_NULL.replace("columns: [", "columns: [{name: id, data_tests: [unique]}, ")
    # This one fails until the last window is in place.
    complete = f"select count(*) as n from {{{{ ref('daily') }}}} except select count(*) from {EVENTS}"
    team.write({"shop/models/daily.yml": tests, "shop/tests/complete.sql": complete})
    team.models(daily=team.microbatch()).add((1, 6), (2, 5, "null"), (3, 4), (4, 3), (5, 0))
    assert team.sync(ok=False) == {"daily": [each for each in EVERY if each != day(5)]}
    assert f"1 window ({day(5)}) of 7 failed" in team.report.failed["db/mart/daily"]
    assert (team.ids("daily"), team.flags("daily")) == ([1, 3, 4, 5], {"failed": [day(5)]})
    team.add((6, 3))
    assert team.sync(ok=False) == {"daily": [day(3)]}
    team.sql("update raw.events set amount = 1")
    assert team.sync() == {"daily": [day(5)]}
    assert (team.ids("daily"), team.flags("daily")) == ([1, 2, 3, 4, 5, 6], {})
    assert len(team.report.checks) == 3

    team.sql("update raw.events set amount = null where id = 1")
    assert team.build(ok=False, full_refresh=True) == {}
    assert team.sql("select count(amount) from mart.daily") == [(6,)]


def test_a_cancelled_backfill_goes_on_where_it_stopped_and_only_when_asked(local):
    local.models(daily=local.microbatch()).add((1, 5))
    local.sync()
    workspace = local.project.workspace
    request = backfill_request(
        workspace.graph, build_request(workspace.graph), windows.Span.parse(day(6), day(1))
    )

    class Stopper(Listener):
        def windows_built(self, node, built):
            if node.windows.label(*built.windows) == day(5):
                execution.cancel()

    execution = Execution(workspace, request, listener=Stopper())
    with pytest.raises(Cancelled):
        execution.run()
    assert local.sync() == {}
    assert local.build(day(6), day(1)) == {"daily": [day(4), day(3), day(2)]}
    assert local.build(day(6), day(1)) == {"daily": EVERY[:5]}


def test_hooks_run_once_and_windows_run_side_by_side(project, postgres):
    team = Windows(project, {**postgres, "threads": 3})
    team.sql("create table raw.log (line text)")
    hooks = {name: f"insert into raw.log values ('{name}')" for name in ("pre_hook", "post_hook")}
    query = f"select *, statement_timestamp() as began, pg_sleep(0.5)::text as slept from {EVENTS}"
    team.models(
        daily=team.microbatch(query, **hooks), serial=team.microbatch(query, concurrent_batches=False)
    )
    team.add(*((ago, ago) for ago in range(DAYS + 1)))
    team.sync()
    assert team.sql("select line from raw.log") == [("pre_hook",), ("post_hook",)]
    assert team.ids("daily") == list(range(DAYS + 1))
    overlap = "b.began between a.began and a.began + interval '0.5 s' and a.id <> b.id"
    assert team.sql(f"select 1 from mart.daily as a join mart.daily as b on {overlap}")
    assert not team.sql(f"select 1 from mart.serial as a join mart.serial as b on {overlap}")


def test_sqlx_windows_run_side_by_side(project, postgres, monkeypatch):
    team = Windows(project, {**postgres, "threads": 2}).with_sqlx(
        daily=sqlx("SELECT * FROM ${ref('events')}")
    )
    add_rows, meeting = TranslatedBackend._add_rows, threading.Barrier(2, timeout=30)

    def meet(backend, build, *more):
        if day(5) in build.window[1] or day(4) in build.window[1]:
            meeting.wait()
        return add_rows(backend, build, *more)

    monkeypatch.setattr(TranslatedBackend, "_add_rows", meet)
    team.add(*((ago, ago) for ago in range(DAYS + 1)))
    assert (team.sync(), team.ids("daily")) == ({"daily": EVERY}, list(range(DAYS + 1)))


def test_a_new_window_is_built_when_it_begins_and_runs_no_append_again(local, monkeypatch):
    log = "{{ config(materialized='incremental') }} select id from {{ ref('daily') }}"
    local.models(daily=local.microbatch(), log=log).add((1, 1), (2, -2))
    local.sync()
    monkeypatch.setattr(windows, "now", lambda: datetime.now(UTC) + timedelta(1))
    assert (local.sync(), local.ids("log")) == ({"daily": [day(-1)]}, [1])
    monkeypatch.setattr(windows, "now", lambda: datetime.now(UTC) + timedelta(2))
    assert (local.sync(), local.ids("daily")) == ({"daily": [day(-2)]}, [1, 2])


def test_days_follow_the_time_zone_through_daylight_saving(project, engine, monkeypatch):
    monkeypatch.setattr(windows, "now", lambda: datetime(2024, 4, 1, 12, tzinfo=UTC))
    team = Windows(project, engine, "timestamptz")
    zoned = {"pipelines_window": "day", "pipelines_time_zone": "Europe/Paris"}
    tags = ["window_begin:2024-03-30", "window_time_zone:Europe/Paris", "window_lookback:0"]
    team.models(
        paris=config(meta=zoned, begin="2024-03-30", lookback=0) + f"select * from {EVENTS} {IN_WINDOW}",
        monthly=team.microbatch(batch_size="month", begin="2024-01-31", lookback=0),
    ).with_sqlx(sqlx=sqlx("SELECT * FROM ${ref('events')}", "TIMESTAMP", tags))
    team.sync()
    rounds = {
        "2024-03-30 23:00:00+00": {**each(["2024-03-31"], "paris", "sqlx"), "monthly": ["2024-03"]},
        "2024-03-31 21:59:59+00": {**each(["2024-03-31"], "paris", "sqlx"), "monthly": ["2024-03"]},
        "2024-03-31 22:00:00+00": {**each(["2024-04-01"], "paris", "sqlx"), "monthly": ["2024-03"]},
        "2024-03-01 00:30:00+01": {"monthly": ["2024-02"]},
    }
    for id_, (time, expected) in enumerate(rounds.items()):
        team.sql(f"insert into raw.events values ({id_}, '{time}', 1)")
        assert team.sync() == expected
    assert (team.ids("paris"), team.ids("sqlx"), team.ids("monthly")) == ([0, 1, 2], [0, 1, 2], [0, 1, 2, 3])


@pytest.mark.parametrize("kind", ["date", "text"])
def test_a_late_row_arrives_whatever_the_type_of_its_time(project, kind):
    team = Windows(project, {"type": "duckdb", "path": "db.duckdb"}, kind)
    team.models(daily=team.microbatch()).sync()
    team.sql(f"insert into raw.events values (1, '{day(4)}', 1)")
    assert day(1) not in team.sync()["daily"]
    assert team.ids("daily") == [1]


def test_late_rows_arrive_from_files_and_through_ephemeral_models(local):
    file = "{name: files, config: {event_time: happened}, meta: {external_location: 'events.csv'}}"
    rows = f"id,happened\n1,{day(5)} 01:00:00\n"
    local.write({"shop/models/sources.yml": SOURCES.replace("{name: rates}", file), "shop/events.csv": rows})
    local.models(
        inline=f"{{{{ config(materialized='ephemeral', event_time='happened') }}}} select * from {EVENTS}",
        daily=local.microbatch("select * from {{ ref('inline') }}"),
        filed=local.microbatch("select * from {{ source('raw', 'files') }}"),
    ).sync()
    local.write({"shop/events.csv": f"{rows}2,{day(4)} 01:00:00\n"}).add((3, 3))
    assert local.sync() == {"filed": [day(4)], "daily": [day(3)]}


def test_windows_that_have_ended_are_all_history(local):
    meta = {"pipelines_window": "day", "pipelines_window_until": day(3)}
    local.models(daily=config(meta=meta) + f"select * from {EVENTS} {IN_WINDOW}").add((1, 4), (2, 3))
    assert local.sync() == {"daily": EVERY[:3]}
    assert local.build() == {"daily": [day(4)]}
    local.sql("delete from raw.events")
    assert (local.build(), local.sync(), local.sync(), local.ids("daily")) == ({}, {}, {}, [1])


def test_a_table_that_dbt_built_is_adopted_and_its_expired_history_kept(local):
    local.models(daily=local.microbatch()).add((1, 6), (2, 5), (3, 5), (4, 3))
    local.sql("create schema mart")
    local.sql("create table mart.daily as from raw.events")
    local.sql("delete from raw.events where id < 3")
    assert local.sync() == {"daily": EVERY[-2:]}
    local.add((5, 6), (6, 5), (7, 3))
    assert local.sync() == {"daily": [day(3)]}
    assert (local.ids("daily"), local.flags("daily")) == ([1, 2, 3, 4, 7], {"shrunk": [day(6), day(5)]})


def test_rows_that_vanish_while_their_window_is_restated_cost_no_history(project, postgres):
    team = Windows(project, postgres)
    team.models(daily=config(**OPT_IN) + f"select * from {EVENTS} {IN_WINDOW}").add((1, 5), (2, 5))
    team.sync()
    team.add((3, 5))
    loader = servers.open_engine(postgres)
    team.windows_planned = lambda node, count: loader.execute("truncate raw.events")
    assert team.sync() == {}
    loader.close()
    assert (team.ids("daily"), team.flags("daily")) == ([1, 2], {"shrunk": [day(5)]})


def test_an_opted_in_model_may_gain_a_column(team):
    model = config(on_schema_change="append_new_columns", **OPT_IN) + f"select * from {EVENTS} {IN_WINDOW}"
    team.models(daily=model).add((1, 0), (2, 1), (3, 4))
    team.sync()
    team.models(daily=model.replace("select *", "select *, 5 as five")).sync()
    assert team.sql("select five from mart.daily order by id") == [(5,), (5,), (None,)]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (config(**OPT_IN) + f"select * from {EVENTS}", "does not use the window"),
        (
            config(materialized="table", **OPT_IN) + f"select * from {EVENTS} {IN_WINDOW}",
            "not an incremental",
        ),
        (
            config(**OPT_IN) + f"select * from {{{{ source('raw', 'rates') }}}} {IN_WINDOW}",
            "none of its inputs",
        ),
        (
            config(meta={"pipelines_window": "week"}) + f"select * from {EVENTS} {IN_WINDOW}",
            "not a window size",
        ),
        (
            sqlx("SELECT * FROM ${ref('events')}", tags=["window_time_zone:Europe/Pariss"]),
            "Did you mean 'Europe/Paris'",
        ),
        (sqlx("SELECT * FROM ${ref('events')}", tags=["window_input:evnts.at"]), "Did you mean 'events'"),
        (
            sqlx("SELECT * FROM ${ref('events')}").replace("DECLARE window_end", "DECLARE other"),
            "must declare",
        ),
    ],
    ids=lambda value: value[-20:] if len(value) < 40 else "",
)
def test_a_wrong_opt_in_is_refused_when_the_graph_loads(local, model, message):
    (local.with_sqlx if model.startswith("config") else local.models)(daily=model)
    with pytest.raises(UsageError, match=rf"daily\.sqlx?: .*{message}"):
        local.sync()
