"""A transfer of a large windowed model."""

import pytest

from pipelines.core import hints
from pipelines.tools.transfer.reading import Reader
from tests.support import servers
from tests.support.windows import Windows, day


@pytest.mark.parametrize(("engine_type", "time_type"), [("duckdb", "timestamp"), ("postgres", "timestamptz")])
def test_a_transfer_compares_only_the_windows_that_were_built(
    project, tmp_path, monkeypatch, engine_type, time_type
):
    monkeypatch.setattr(hints, "LARGE_ROWS", 0)
    with servers.database(engine_type, tmp_path) as engine:
        team = Windows(project, engine, time_type)
        team.config["engines"]["far"] = {"type": "duckdb"}
        team.config["transfers"] = {"far/copy/daily": {"from": "db/mart/daily", "key": ["id"]}}
        team.config["streams"] = {"db/raw/events": {"cursor": "id"}}
        team.sql("create index by_id on raw.events (id)")
        team.models(daily=team.microbatch()).add((1, 5), (2, 1), (3, 0))
        team.sync()
        team.add((4, 0), (5, 4))
        team.sql("update raw.events set amount = 9 where id = 2")
        with monkeypatch.context() as patch:
            patch.setattr(Reader, "compared", lambda *_, **__: pytest.fail("All of the source was compared."))
            assert team.sync(quick=True) == {"daily": [day(1), day(0)]}
        copy = "select id, amount from copy.daily order by id"
        assert [tuple(row.values()) for row in project.sql("far", copy)] == [(1, 1), (2, 9), (3, 1), (4, 1)]
        assert team.sync() == {"daily": [day(4)]}
        assert len(project.sql("far", copy)) == 5
