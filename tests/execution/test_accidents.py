from contextlib import closing

import pytest

from pipelines.state.records import StepRecords
from tests.support.large import Large
from tests.support.servers import database
from tests.support.simulation import Simulation
from tests.support.window_model import YEARS, WindowModel


@pytest.mark.parametrize("engine_type", ["duckdb", "postgres"])
def test_readers_see_only_checked_data_and_no_accident_loses_or_doubles_a_row(engine_type, project, tmp_path):
    with (
        database(engine_type, tmp_path) as engine,
        Simulation(project, engine, seed=2013).running() as simulation,
    ):
        for _ in range(14):
            simulation.step(kill_share=0.4)
    assert all(simulation.counts[what] for what in ("kills", "rejected syncs", "syncs", "reads")), (
        simulation.counts
    )
    assert all(simulation.windows.counts[flag] for flag in ("shrunk", "failed", "older code"))


@pytest.mark.parametrize("engine_type", ["duckdb", "postgres"])
def test_quick_looks_at_a_large_table_lose_no_late_row_and_no_history(
    engine_type, project, tmp_path, monkeypatch
):
    with database(engine_type, tmp_path) as engine:
        large = Large(project, engine, monkeypatch)
        model = WindowModel(large, seed=2013)
        if engine_type == "postgres":
            large.sql("create index on raw.events (id); analyze raw.events")
        with closing(large.wire('[streams."db/raw/events"]\ncursor = "id"\n')):
            model.note_run(is_complete=True)
            for _ in range(3):
                for _ in range(2):
                    factor = model.factor
                    model.change(with_bad_rows=False)
                    if model.factor != factor:
                        large.restart_watching()
                    model.add(YEARS[-1])
                    large.look()
                    model.note_run(is_complete=False)
                model.counts["estimated"] += is_estimated(project.workspace, "db/mart/yearly")
                large.settle()
                model.note_run(is_complete=True)
                assert not model.compare(project.workspace.engine("db").query, project.workspace)
    assert model.counts["estimated"] and model.counts["shrunk"], model.counts


def is_estimated(workspace, key):
    node = workspace.graph.nodes[key]
    return StepRecords(workspace, workspace.names(create=False)).read([node])[node].estimated
