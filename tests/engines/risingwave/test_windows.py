"""Time windows on the stand-in, which like RisingWave has no transactions."""

import pytest

from tests.engines.risingwave.team import Team
from tests.support.windows import EVENTS, IN_WINDOW, NOT_NULL, Windows, config, day, each

SHORT = {"begin": day(3), "lookback": 0}


def opted(**settings):
    return (
        config(meta={"pipelines_window": "day"}, **SHORT, **settings) + f"select * from {EVENTS} {IN_WINDOW}"
    )


@pytest.fixture
def team(project, database):
    return Windows(project, {**database.table, "retries": 0, "lease_seconds": 1})


def test_a_late_row_arrives_and_a_backfill_removes_rows_that_are_gone(team):
    models = {
        "daily": team.microbatch(unique_key="id", **SHORT),
        "keyed": opted(unique_key="id"),
        "plain": opted(),
        "copied": opted(pre_hook="{% if is_incremental() %} delete from {{ this }} where id < 0 {% endif %}"),
    }
    team.write({"shop/models/daily.yml": NOT_NULL.replace("daily", "plain")})
    team.models(**models).add((1, 3), (2, 2), (3, 2))
    team.sync()
    team.add((4, 2))
    team.sql("delete from raw.events where id = 1")
    assert team.sync() == each([day(2)], *models)
    assert [team.ids(model) for model in models] == [[1, 2, 3, 4]] * 4
    team.sql("delete from raw.events where id = 2")
    assert team.build(day(3), day(1)) == each([day(3), day(2)], *models)
    assert [team.ids(model) for model in models] == [[3, 4]] * 4


@pytest.mark.parametrize("moment", ['^DELETE FROM "mart"."daily"', '^INSERT INTO "mart"."daily"'])
def test_a_window_that_is_cut_off_is_finished_even_if_its_input_has_expired(team, database, moment):
    team.models(daily=opted()).add((1, 3), (2, 2))
    team.sync()
    team.add((3, 3))
    with Team(team.project, database).cut_off(moment):
        team.sync(ok=False)
    team.sql("delete from raw.events where id != 2")
    team.sync()
    assert (team.ids("daily"), team.flags("daily")) == ([1, 2, 3], {"shrunk": [day(3)]})
