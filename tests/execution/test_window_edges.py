"""Windowed models whose table, settings or sources change in less usual ways."""

import pytest

from tests.support.windows import DAYS, EVENTS, IN_WINDOW, SOURCES, Windows, config, day, sqlx

EVERY = [day(ago) for ago in range(DAYS, -1, -1)]
OPT_IN = {"meta": {"pipelines_window": "day"}}
WIPE = "{% macro wipe() %}{% do run_query('delete from mart.daily') %}{% endmacro %}"
UNIQUE = "models: [{name: daily, columns: [{name: id, data_tests: [unique]}]}]"


@pytest.fixture
def local(project):
    return Windows(project, {"type": "duckdb", "path": "db.duckdb"})


@pytest.fixture
def server(project, postgres):
    return Windows(project, {**postgres, "threads": 3})


def test_a_model_that_always_refreshes_keeps_all_its_windows(local):
    local.models(daily=local.microbatch(full_refresh=True)).add((1, 6), (2, 3), (3, 0))
    assert (local.sync(), local.ids("daily")) == ({"daily": EVERY}, [1, 2, 3])
    assert (local.build(day(3), day(2)), local.ids("daily")) == ({"daily": [day(3)]}, [1, 2, 3])


def test_a_view_that_becomes_windowed_gets_every_window(local):
    local.models(daily=f"select * from {EVENTS}").add((1, 6), (2, 0))
    local.with_sqlx(sqlx="config {type: 'view'} SELECT * FROM ${ref('events')}").sync()
    local.models(daily=local.microbatch()).with_sqlx(sqlx=sqlx("SELECT * FROM ${ref('events')}"))
    assert local.sync() == {"daily": EVERY, "sqlx": EVERY}
    assert (local.ids("daily"), local.ids("sqlx"), local.flags("daily")) == ([1, 2], [1, 2], {})


def test_a_source_that_is_dropped_and_restored_leaves_no_flag(local):
    local.models(daily=local.microbatch()).add((1, 6), (2, 1))
    local.sync()
    local.sql("alter table raw.events rename to away")
    assert (local.sync(ok=False), local.ids("daily")) == ({}, [1, 2])
    local.sql("alter table raw.away rename to events")
    assert local.sync() == {"daily": EVERY[-2:]}
    assert (local.ids("daily"), local.flags("daily"), local.sync()) == ([1, 2], {}, {})


def test_history_outlasts_an_earlier_beginning_and_a_restore_after_a_failed_build(local):
    local.models(daily=local.microbatch(begin=day(3))).add((1, 6), (2, 5), (3, 3))
    local.sql("create schema mart")
    local.sql("create table mart.daily as from raw.events")
    local.sync()
    local.sql("delete from raw.events where id < 3")
    local.models(daily=local.microbatch()).sync()
    assert local.ids("daily") == [1, 2, 3]

    local.sql("alter table mart.daily rename to backup")
    local.sql("alter table raw.events rename to away")
    local.build(day(6), ok=False)
    local.sql("alter table mart.backup rename to daily")
    local.sql("alter table raw.away rename to events")
    local.sync()
    assert local.ids("daily") == [1, 2, 3]


def test_an_adopted_window_is_not_restated_with_fewer_rows_than_it_has(local):
    local.models(daily=local.microbatch()).add((1, 6), (2, 4), (3, 4), (4, 4))
    local.sync()
    local.sql("delete from raw.events where id in (2, 3)")
    local.models(daily=local.microbatch(batch_size="hour", begin=day(4), lookback=0)).sync()
    local.add((5, 4))
    assert local.sync() == {}
    assert local.ids("daily") == [1, 2, 3, 4]
    assert local.flags("daily")["shrunk"] == [f"{day(4)} 00:00"]
    assert local.sync() == {}


def test_a_row_that_moves_to_an_earlier_recent_window_fails_no_check(local):
    local.write({"shop/models/daily.yml": UNIQUE}).models(daily=local.microbatch()).add((1, 0))
    local.sync()
    local.sql("update raw.events set happened = happened - interval 1 day")
    assert (local.sync(), local.ids("daily")) == ({"daily": EVERY[-2:]}, [1])


def test_the_newest_window_that_has_a_key_keeps_its_row(server):
    slow_when_old = f"select *, pg_sleep((amount = 2)::int * 0.3)::text as slept from {EVENTS}"
    keyed = sqlx("SELECT * FROM ${ref('events')}").replace("type:", 'uniqueKey: ["id"], type:')
    server.models(daily=server.microbatch(slow_when_old)).with_sqlx(sqlx=keyed)
    server.add((1, 5, 2), (1, 4, 3), (1, 3, 4))

    def amounts():
        return [server.sql(f"select amount from mart.{name} where id = 1") for name in ("daily", "sqlx")]

    server.sync()
    assert amounts() == [[(4,)]] * 2
    server.add((2, 5))
    assert server.sync() == {"daily": [day(5), day(3)], "sqlx": [day(5), day(3)]}
    assert (amounts(), server.sync()) == ([[(4,)]] * 2, {})


def test_a_sessions_time_zone_touches_no_window(project, postgres, monkeypatch):
    team = Windows(project, postgres, "timestamptz")
    team.models(daily=team.microbatch()).add((1, 5), (2, 4))
    team.sync()
    project.close()
    monkeypatch.setenv("PGTZ", "America/Los_Angeles")
    team.add((3, 4))
    assert team.sql("show timezone") == [("America/Los_Angeles",)]
    assert (team.sync(), team.ids("daily")) == ({"daily": [day(4)]}, [1, 2, 3])


def test_a_pre_hook_that_must_follow_the_commit_is_not_lost(server):
    server.models(daily=server.microbatch(pre_hook="grant usage on schema mart to public")).sync()
    assert server.sql("select has_schema_privilege('public', 'mart', 'usage')") == [(True,)]


def test_a_dimension_is_not_followed_by_a_time_that_is_not_the_windows(local):
    local.sql("alter table raw.rates add column happened timestamp default '2000-01-01'")
    dated = "{name: rates}, {name: dated, identifier: users, config: {event_time: happened}}"
    local.sql("create table raw.users as from raw.rates")
    joined = f"select e.*, rate from {EVENTS} as e, {{{{ source('raw', 'rates') }}}}"
    rate = "(select rate from {{ source('raw', 'dated').render() }}) as rate"
    local.write({"shop/models/sources.yml": SOURCES.replace("{name: rates}", dated)}).models(
        inline=f"{{{{ config(materialized='ephemeral', event_time='happened') }}}} {joined}",
        daily=local.microbatch("select * from {{ ref('inline') }}"),
        opted=config(**OPT_IN) + f"select *, {rate} from {EVENTS} {IN_WINDOW}",
    ).sync()
    local.sql("update raw.rates set rate = 2; update raw.users set rate = 2")
    assert local.sync() == {"daily": EVERY[-2:], "opted": EVERY[-2:]}


def test_what_dbts_own_command_wrote_with_other_code_is_replaced(local):
    local.models(daily=local.microbatch(f"select *, {{{{ var('n', 1) }}}} as n from {EVENTS}")).add((1, 0))
    local.write({"shop/macros/wipe.sql": WIPE}).sync()
    local.project.close()
    local.project.cli("dbt", "run", "--vars", "{n: 2}")
    assert local.sql("select n from mart.daily") == [(2,)]
    assert (local.sync(), local.sql("select n from mart.daily")) == ({"daily": EVERY[-2:]}, [(1,)])
    local.project.close()
    local.project.cli("dbt", "run-operation", "wipe")
    assert (local.ids("daily"), local.sync(), local.ids("daily")) == ([], {"daily": EVERY[-2:]}, [1])


def test_windows_side_by_side_may_each_add_the_same_column(server):
    is_later = f"model.batch and model.batch.event_time_start | string > '{day(5)}'"
    more = f"{{% if {is_later} %}}, 5 as five{{% endif %}}"
    query = f"select *, pg_sleep(0.1)::text as slept {more} from {EVENTS}"
    server.write({"shop/models/daily.yml": UNIQUE}).add(*((ago, ago) for ago in range(DAYS + 1)))
    server.models(daily=server.microbatch(query, on_schema_change="append_new_columns"))
    assert server.sync() == {"daily": EVERY}
    assert server.sql("select count(*), count(five) from mart.daily") == [(7, 6)]


def test_on_run_end_hooks_are_told_of_a_failed_window(local):
    hook = "create table raw.log as select '{{ results[0].status }}' as status"
    local.write({"shop/dbt_project.yml": f'name: shop\non-run-end: "{hook}"'}).add((1, 3))
    local.models(daily=local.microbatch(f"select *, error('no ' || id) as e from {EVENTS}")).sync(ok=False)
    assert local.sql("from raw.log") == [("error",)]
