"""A cancelled run frees its engine whatever it is doing, commits nothing, and has not failed."""

import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest
from dagster import DagsterRunStatus, materialize

from pipelines.assets.graph_op import graph_assets
from pipelines.assets.instance import open_instance
from pipelines.core.cancellation import has_abandoned_work
from pipelines.core.errors import Cancelled
from pipelines.core.requests import sync_request
from pipelines.execution.executor import Execution
from pipelines.state.records import StepRecords
from tests.support.checked import DBT_PROJECT, ORDERS, Mart, dbt_model
from tests.support.dev_server import eventually
from tests.support.servers import database, open_engine

PATIENCE = 60  # seconds; it only keeps a broken test from hanging
ASLEEP = "select 1 from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()"
SLEEP = "select count(pg_sleep(600)) from raw.orders where id = 3"
CLAIMED = """select 1 from pg_locks join pg_database d on d.oid = database
where locktype = 'advisory' and datname = current_database()"""
ROWS = f"select id from {ORDERS}"
PYTHON = """
import ctypes, pathlib, time

def model(dbt, session):
    orders = dbt.source("raw", "orders")
    if pathlib.Path("{root}/slow").exists():
        session.execute("insert into raw.orders values (9, 90)")
        pathlib.Path("{root}/started").touch()
        {stall}
    return orders
"""
CATCHING = """while pathlib.Path("../slow").exists():
            try: time.sleep(0.1); session.execute("insert into raw.orders values (9, 90)")
            except BaseException: pass"""


@pytest.fixture
def duck(project, tmp_path):
    with database("duckdb", tmp_path) as engine:
        yield Mart(project, engine)


@pytest.fixture
def pg(project, postgres):
    yield Mart(project, postgres)
    project.close()


def cancel_when(mart, condition):
    workspace = mart.project.workspace
    execution = Execution(workspace, sync_request(workspace.graph))
    running = execution.start()
    eventually(lambda: running.done() or condition())
    execution.cancel()
    assert isinstance(running.exception(PATIENCE), Cancelled)
    assert not execution.report.failed


def failures(mart):
    workspace = mart.project.workspace
    records = StepRecords(workspace, workspace.names(create=False)).read(workspace.graph.needs)
    return [step.id for step, record in records.items() if record.failures or record.rejected]


def stall_python(mart, stall):
    """Returns the file that appears once the model has stalled."""
    root = mart.project.root
    mart.dbt({"models/slow.py": PYTHON.format(root=root, stall=stall)}).syncs()
    mart.sql("insert into raw.orders values (3, 30)")
    (root / "slow").touch()
    return root / "started"


def assert_recovers(mart):
    path = str(mart.project.workspace.config.engines["db"].path)
    subprocess.run(
        [sys.executable, "-c", "import duckdb, sys; duckdb.connect(sys.argv[1])", path], check=True
    )
    assert mart.ids("slow") == [1, 2]
    assert not failures(mart)
    (mart.project.root / "slow").unlink()
    mart.syncs()
    assert mart.ids("slow") == [1, 2, 3]


@contextmanager
def command(mart, *arguments):
    words = [sys.executable, "-m", "pipelines", *arguments, "--env", "prod"]
    with subprocess.Popen(words, cwd=mart.project.root, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("stall", ["while True: pass", CATCHING], ids=["looping", "catching"])
def test_a_python_model_is_left_behind_in_the_callers_process(duck, stall):
    started = stall_python(duck, stall.replace("..", str(duck.project.root)))
    cancel_when(duck, started.exists)
    assert_recovers(duck)
    eventually(lambda: not has_abandoned_work())


def test_a_signal_cancels_a_command_that_is_in_a_c_call(duck):
    started = stall_python(duck, "ctypes.CDLL(None).sleep(600)")
    with command(duck, "sync") as process:
        eventually(started.exists)
        process.terminate()
        said = process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode, said.splitlines()[-1]) == (1, "Error: The run was cancelled.")
    assert "Traceback" not in said
    with open_instance(duck.project.workspace.config) as instance:
        assert [run.status for run in instance.get_runs()] == [DagsterRunStatus.CANCELED]
    assert_recovers(duck)


def test_a_command_ends_although_its_model_holds_pythons_lock(duck):
    started = stall_python(duck, "sum(range(10**14))")
    with command(duck, "build") as process:
        eventually(started.exists)
        process.send_signal(signal.SIGINT)
        assert "The run was cancelled" in process.communicate(timeout=PATIENCE)[1]
    assert_recovers(duck)


@pytest.mark.parametrize(
    "files",
    [
        {"models/slow.sql": dbt_model(ROWS, materialized="table", post_hook=SLEEP)},
        {"tests/sleepy.sql": f"select 1 from {{{{ ref('slow') }}}} where ({SLEEP}) > 0"},
        {"dbt_project.yml": f'{DBT_PROJECT}on-run-start: ["{SLEEP}"]'},
    ],
    ids=["hook", "test", "on-run-start"],
)
def test_postgres_is_freed(pg, files):
    pg.dbt({"models/slow.sql": dbt_model(ROWS, materialized="table")}).dbt(files).syncs()
    pg.sql("insert into raw.orders values (3, 30)")
    with closing(open_engine(pg.engine)) as outside:
        cancel_when(pg, lambda: outside.query(ASLEEP))
    assert not pg.sql(ASLEEP)
    assert not pg.sql(CLAIMED)
    assert pg.ids("slow") == [1, 2]
    assert not failures(pg)
    pg.sql("update raw.orders set id = 4 where id = 3")
    pg.syncs()
    assert pg.ids("slow") == [1, 2, 4]


def test_a_statement_that_outlives_one_interrupt_gets_another(pg):
    stubborn = (
        "do $$ begin perform pg_sleep(600); exception when query_canceled then perform pg_sleep(600); end $$"
    )
    pg.dbt({"models/slow.sql": dbt_model(ROWS, materialized="table", post_hook=stubborn)})
    with closing(open_engine(pg.engine)) as outside:
        cancel_when(pg, lambda: outside.query(ASLEEP))
    assert pg.sql("select to_regclass('mart.slow')") == [(None,)]


def test_the_query_of_a_killed_process_ends(pg):
    pg.dbt({"models/slow.sql": dbt_model("select 1 as id from pg_sleep(600)", materialized="table")})
    with command(pg, "sync"):
        eventually(lambda: pg.sql(ASLEEP))
    eventually(lambda: not pg.sql(ASLEEP), PATIENCE)


def test_waiting_for_the_file_can_be_cancelled(duck, caplog, monkeypatch):
    monkeypatch.setattr("pipelines.engines.duckdb.file._SILENT_WAIT_SECONDS", 0)
    duck.sqlx(slow='config {type: "table"} select id from ${ref("raw", "orders")}')
    path = str(duck.project.workspace.config.engines["db"].path)
    hold = "import duckdb, sys; held = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", hold, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        cancel_when(duck, lambda: "another program has it open" in caplog.text)
    duck.syncs()
    assert duck.ids("slow") == [1, 2]


def test_an_interrupt_that_comes_while_dagster_stores_an_event_stops_the_query(pg, monkeypatch):
    slow = "select id from {{ ref('quick') }}, pg_sleep(600)"
    pg.dbt({"models/quick.sql": ROWS, "models/slow.sql": dbt_model(slow, materialized="table")})
    workspace, executions = pg.project.workspace, []

    def start(request, listener, run_id):
        executions.append(Execution(workspace, request, None, listener, run_id))
        return executions[0]

    with open_instance(workspace.config) as instance, closing(open_engine(pg.engine)) as outside:
        store = instance.handle_new_event

        def interrupted(event, **options):
            if event.is_dagster_event and event.dagster_event.is_step_materialization:
                eventually(lambda: outside.query(ASLEEP))
                signal.raise_signal(signal.SIGINT)
            store(event, **options)

        monkeypatch.setattr(instance, "handle_new_event", interrupted)
        steps = workspace.graph.steps(["db/mart/quick", "db/mart/slow"])
        assets = graph_assets(workspace.config, workspace.graph, steps, start)
        result = materialize(assets, instance=instance, raise_on_error=False)
        assert not result.success
        eventually(lambda: isinstance(executions[0].error, Cancelled), PATIENCE)
        assert not outside.query(ASLEEP)
