"""Builds, fails, cancels and kills dbt and SQLX models on every engine. gaps.py lists what does not work.

One project serves all the tests of an engine and a tool. Each test changes only a source of its own, or
compares with the rows that it found, so they may run in any order.
"""

import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import SimpleNamespace

import pytest

from pipelines.core.errors import Cancelled
from pipelines.core.requests import sync_request
from pipelines.execution.executor import Execution
from tests.contract.harness import Database, case
from tests.contract.models import KINDS
from tests.contract.sites import Site, key
from tests.support.forked import started
from tests.support.project import Project
from tests.support.servers import ADAPTER_TYPES, database, engine_types, open_engine

FIRST = [(1, 10), (2, 20), (4, 40)]
SECOND = [(1, 10), (2, 21), (3, 30)]
EXPECTED = {  # after each round; any other kind shows its source
    "append": (FIRST, sorted(FIRST + SECOND)),
    "keyed": (FIRST, [*SECOND, (4, 40)]),
    "microbatch": (FIRST, [*SECOND, (4, 40)]),  # the deleted event is in a batch that is not built again
    "snapshot": (FIRST, sorted({*FIRST, *SECOND})),
    "seed": ([(1, 10)], [(1, 10), (2, 20)]),
}
PATIENCE = 60  # seconds; it only keeps a broken test from hanging


@pytest.fixture(
    scope="module",
    params=[
        case(engine, (engine, tool), id=f"{engine}-{tool}", group=f"{engine}-{tool}")
        for engine, tool in [*product(engine_types(), KINDS), *product(ADAPTER_TYPES, ["dbt"])]
    ],
)
def site(request, tmp_path_factory):
    """Synced twice, with new data between. `rounds` has each sync's report, and the rows that it left."""
    engine_type, tool = request.param
    folder = tmp_path_factory.mktemp("contract")
    with database(engine_type, folder) as table, pytest.MonkeyPatch.context() as patch:
        db = Database(table, open_engine(table), f"contract_{uuid.uuid4().hex[:8]}")
        patch.setenv("PIPELINES_BRANCH", db.schema)
        made = Site(folder, db, tool)
        try:
            made.rounds = [sync_and_read(made)]
            made.second_round()
            made.rounds.append(sync_and_read(made))
            yield made
        finally:
            made.close()
            db.clean_up()


def sync_and_read(site):
    report = site.sync()
    built = [kind for kind in KINDS[site.tool] if key(kind) not in report.failed]
    built = [kind for kind in built if key(kind) in site.workspace.graph.nodes]
    return SimpleNamespace(report=report, rows={kind: site.rows(kind) for kind in built})


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"Gave up waiting until {what}."
        time.sleep(0.05)


def slow_batch(site, amount, seconds):
    """Gives `slow` a new row to append, in a query that takes this long. Returns the rows that it has now."""
    if not site.brake:
        pytest.skip("brakes.py cannot slow a query on this server.")
    site.sync()
    before = site.rows("slow")
    site.db.change(site.batch, {"id": [1], "amount": [amount]})
    site.brake.apply(seconds)
    return before


@pytest.mark.parametrize("kind", sorted({kind for kinds in KINDS.values() for kind in kinds}))
def test_each_kind_of_model_follows_its_source(site, kind):
    for synced, expected in zip(site.rounds, EXPECTED.get(kind, (FIRST, SECOND)), strict=True):
        assert key(kind) not in synced.report.failed, synced.report.failed[key(kind)]
        assert synced.rows[kind] == expected


def test_a_data_test_or_assertion_passes_and_then_finds_the_bad_row(site):
    [passed], [failed] = ([ran.verdict for ran in synced.report.checks.values()] for synced in site.rounds)
    assert passed.passed
    assert (failed.passed, failed.errored, failed.failing_rows) == (False, False, 1)


def test_a_table_that_fails_its_check_is_held_back_where_the_capabilities_say_so(site):
    holds_back = "table" in site.db.engine.capabilities.holds_back
    assert (key("guarded") in site.rounds[1].report.failed) == holds_back
    assert site.rows("guarded") == (FIRST if holds_back else SECOND)


def test_a_failure_keeps_the_old_table_and_stops_only_its_descendants(site):
    site.db.change(site.notes, {"id": [1], "note": ["many"]})
    report = site.sync()
    assert "many" in report.failed[key("fragile")]
    assert key("after_fragile") in report.held
    assert site.rows("fragile") == site.rows("after_fragile") == [(1, 1)]
    assert site.rows("independent", "note") == [("many",)]

    site.db.change(site.notes, {"id": [1], "note": ["2"]})
    assert {key("fragile"), key("after_fragile")} <= set(site.sync().built)
    assert site.rows("fragile") == site.rows("after_fragile") == [(1, 2)]
    assert not site.sync().built


def test_cancelling_stops_the_query_and_the_next_sync_appends_once(site, request):
    before = slow_batch(site, 2, seconds=3 * PATIENCE)
    request.addfinalizer(site.brake.release)
    workspace = site.workspace
    execution = Execution(workspace, sync_request(workspace.graph))
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(execution.run)
        wait_until(lambda: run.done() or site.brake.is_running(), "the query runs")
        assert not run.done(), run.result()
        execution.cancel()
        assert isinstance(run.exception(PATIENCE), Cancelled)
    wait_until(lambda: not site.brake.is_running(), "the engine has stopped the query")
    site.brake.release()
    assert site.rows("slow") == site.rows("after_slow") == before

    assert key("after_slow") in site.sync().built
    assert site.rows("slow") == site.rows("after_slow") == sorted([*before, (1, 2)])


@pytest.fixture(scope="module")
def killed(site):
    """A process gets SIGKILL during its query. The server finishes what it was sent, and `sync` follows."""
    before = slow_batch(site, 3, seconds=4)
    with started(Project(site.root).sync) as victim:
        wait_until(lambda: not victim.is_alive() or site.brake.is_running(), "the query runs")
    assert victim.exitcode == -signal.SIGKILL
    site.brake.release()
    wait_until(lambda: not site.brake.is_running(), "the dead run's query has ended")
    report = site.sync()
    if "was cut off" in report.failed.get(key("slow"), ""):  # it ended without its rows, as a person can see
        assert site.db.engine.capabilities.orphans_appends
        report = site.build(key("slow"), key("after_slow"))
    return SimpleNamespace(
        report=report,
        expected=sorted([*before, (1, 3)]),
        rows=site.rows("slow"),
        descendant=site.rows("after_slow"),
        again=site.sync(),
    )


def test_the_sync_after_a_kill_finishes_the_work_and_loses_no_row(killed):
    assert {key("slow"), key("after_slow")} <= set(killed.report.built), killed.report.failed
    assert set(killed.rows) == set(killed.expected)
    assert killed.descendant == killed.rows
    assert not killed.again.built


def test_a_kill_doubles_no_row(killed):
    assert killed.rows == killed.expected
