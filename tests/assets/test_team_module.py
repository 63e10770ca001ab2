"""`definitions = "module"`: the team's own assets and checks, as a part of the graph."""

import os
import sys
import uuid

import dagster as dg
import pytest
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus, InstigatorType

from pipelines import load_definitions
from pipelines.assets.instance import open_instance
from pipelines.assets.launch import run_request
from pipelines.core.errors import UsageError
from pipelines.core.planner import Planner
from pipelines.core.requests import build_request, steps_request, sync_request
from pipelines.dagster_internals.runs import module_origin
from pipelines.sensors.watch import StreamWatch
from pipelines.state.observer import Observer
from pipelines.worker.warm_process import Task, Trigger, _Runner
from pipelines.workspace import LiveWorkspace
from tests.support.samples import DBT, DUCKDB, ORDERS, STREAM, TABLE, shop

SOURCES = "sources: [{name: raw, tables: [{name: orders}, {name: scores}]}]"
MODELS = {
    "sources.yml": SOURCES,
    "clean": TABLE + "select * from " + ORDERS,
    "report": TABLE + "select id, score from {{ source('raw', 'scores') }}",
    "audited": TABLE + "select * from {{ ref('clean') }}",
    "apart": TABLE + "select * from " + ORDERS,
}
DEFS = """
    from pathlib import Path

    import dagster as dg

    from pipelines.resources import Tables
    from team import rules

    HERE = Path(__file__).parent.parent

    def note(name):
        with (HERE / "calls.txt").open("a") as calls:
            calls.write(name + " ")

    @dg.failure_hook
    def page(context):
        note("paged")

    @dg.asset(
        key=["db", "raw", "scores"],
        deps=[["db", "main", "clean"]],
        code_version=rules.VERSION,
        hooks={page},
        retry_policy=dg.RetryPolicy(max_retries=1),
    )
    def scores(tables: Tables):
        note("scores")
        if (HERE / "broken").exists():
            raise ValueError("no model to score with")
        query = f"select id, {rules.SCORE} as score from clean"
        tables.execute("db", f"create or replace table raw.scores as {query}")

    @dg.asset(deps=[["db", "main", "report"]])
    def total(tables: Tables) -> dg.Output[int]:
        [row] = tables.query("db", "select sum(score) as n from main.report")
        return dg.Output(row["n"], data_version=dg.DataVersion(str(row["n"])))

    @dg.asset
    def mail(total: int) -> None:
        note(f"mail={total}")
        if (HERE / "interrupted").exists():
            raise dg.DagsterExecutionInterruptedError

    @dg.asset_check(asset=["db", "main", "clean"], blocking=True)
    def positive(tables: Tables):
        return dg.AssetCheckResult(passed=not tables.query("db", "from clean where amount < 0"))

    defs = dg.Definitions([scores, total, mail], asset_checks=[positive])
"""
CLEAN, SCORES, REPORT = "db/main/clean", "db/raw/scores", "db/main/report"
APART, AUDITED, POSITIVE = "db/main/apart", "db/main/audited", "db/main/clean:positive"


def rules(version, score):
    return {"team/rules.py": f"VERSION, SCORE = '{version}', '{score}'"}


@pytest.fixture
def team(project):
    shop(project, MODELS)
    config = 'definitions = "team.defs"\n' + DUCKDB + DBT + STREAM
    return project.write({"pipelines.toml": config, "team/defs.py": DEFS, **rules(1, "amount")})


def plan(project):
    workspace = project.workspace
    planner = Planner(names := workspace.names(create=True), sync_request(workspace.graph))
    return planner.plan(Observer(workspace, names).observe(planner.selected)).steps


def sync(project):
    return run_request(project.workspace, steps_request(plan(project)))


def calls(project):
    file = project.root / "calls.txt"
    made = file.read_text().split() if file.exists() else []
    file.unlink(missing_ok=True)
    return made


def test_assets_are_ordered_rebuilt_and_gated_like_models(team):
    path = list(sys.path)
    built = list(sync(team).built)
    assert [key for key in built if key not in (APART, AUDITED)] == [CLEAN, SCORES, REPORT, "total", "mail"]
    assert (calls(team), plan(team), sys.path) == (["scores", "mail=30"], {}, path)

    team.sql("db", "insert into raw.orders values (3, 0)")  # the total's data version stays the same
    report = sync(team)
    assert (report.ok, report.unchanged, calls(team), plan(team)) == (True, ["mail"], ["scores"], {})
    assert team.sql("db", "select count(*) as n from report") == [{"n": 3}]

    team.write(rules(2, "id + 0"))
    assert {step.id: str(why) for step, why in plan(team).items()}[SCORES] == "its code changed"
    assert (list(sync(team).built), calls(team)) == ([SCORES, REPORT, "total", "mail"], ["scores", "mail=6"])

    team.sql("db", "insert into raw.orders values (4, -1)")
    report = sync(team)
    assert (report.built.keys(), report.checks[POSITIVE].is_error) == ({CLEAN, APART}, True)
    assert report.held == dict.fromkeys([AUDITED, SCORES, REPORT, "total", "mail"], POSITIVE)
    for key in (AUDITED, SCORES):  # the failing check stops a run that does not have it, too
        assert run_request(team.workspace, build_request(team.workspace.graph, [key])).held == {key: POSITIVE}
    assert "scores" not in calls(team)

    team.sql("db", "update raw.orders set amount = 1 where id = 4")
    team.write({"broken": ""})
    report = sync(team)
    assert report.failed == {SCORES: "team/defs.py:29: ValueError: no model to score with"}
    assert (report.built.keys(), report.held.keys()) == ({CLEAN, APART, AUDITED}, {REPORT, "total", "mail"})
    assert calls(team) == ["scores", "scores", "paged"]

    os.remove(team.root / "broken")  # a run from the UI is recorded as any other is
    job = load_definitions(team.root).resolve_implicit_global_asset_job_def()
    keys = [dg.AssetKey(key.split("/")) for key in (SCORES, REPORT, "total", "mail")]
    assert job.execute_in_process(asset_selection=keys).success
    assert (calls(team), plan(team)) == (["scores", "mail=10"], {})


def test_the_worker_runs_python_and_a_failing_check_is_one_alert(team):
    sync(team)
    live, origin = LiveWorkspace(team.workspace), module_origin("pipelines.location", "pipelines")
    sensor = InstigatorState(
        origin.get_instigator_origin("stream"), InstigatorType.SENSOR, InstigatorStatus.RUNNING
    )
    with open_instance(live.loaded.config) as instance:
        runner, said = _Runner(instance, live), []

        def insert(amount):
            team.sql("db", f"insert into raw.orders values (9, {amount})")
            request = StreamWatch(live.current(), "db/raw/orders").decide(lambda *_: ()).request
            task = Task(
                str(uuid.uuid4()), Trigger(request, sensor, live.loaded.graph.hash, "worker", "New rows.")
            )
            outcome = runner.run(task)
            said.append(outcome.summary)
            return outcome.ok, instance.get_run_by_id(task.run_id).is_success, calls(team)

        calls(team)
        assert insert(5) == (True, True, ["scores", "mail=35"])
        team.write(rules(2, "amount * 2"))  # with no restart
        assert insert(5) == (True, True, ["scores", "mail=80"])
        team.write({"interrupted": ""})
        assert (insert(1), said[-1]) == ((True, False, ["scores", "mail=82"]), "Cancelled.")
        assert [insert(-1), insert(-1)] == [(False, False, []), (False, True, [])]
    counts = [team.sql("db", f"select count(*) as n from {name}")[0]["n"] for name in ("apart", "audited")]
    assert counts == [7, 5]


def test_a_branch_and_ci_build_their_own_tables(team, git):
    team.sql("db", "create schema scratch")
    git("add", ".")
    git("commit", "-m", "Add the project")
    sync(team)
    git("checkout", "-b", "feature")
    team.write(rules(2, "id + 0"))
    assert sync(team).ok
    tables = load_definitions(team.root).resources["tables"]
    tables.execute("db", "create table scratch.copied as select sum(score) as n from main.report")
    assert team.sql("db", "from scratch.copied") == [{"n": 3}]
    assert tables.name(REPORT) != '"main"."report"'
    with pytest.raises(UsageError, match="Refused on a branch"):
        tables.execute("db", "drop schema main cascade")
    with pytest.raises(UsageError, match='add "db/raw/orders" to branch_may_write'):
        tables.execute("db", "delete from raw.orders")

    result = team.json("ci", "--changed-since", "main")
    assert result["built"] == [SCORES, REPORT, "total", "mail"]
    assert calls(team)[-1] == "mail=3"
    assert team.sql("db", "select sum(score) as n from raw.scores") == [{"n": 30}]
    assert team.sql("db", "select sum(score) as n from report") == [{"n": 30}]


def test_commands_list_select_and_use_the_teams_executor(project):
    defs = """
        import os
        import dagster as dg

        @dg.op
        def read() -> int:
            return os.getpid()

        @dg.op
        def write(first: int) -> None:
            open("pids.txt", "w").write(f"{first} {os.getpid()}")

        @dg.graph_asset(tags={"slow": ""})
        def pids():
            return write(read())

        defs = dg.Definitions([pids], executor=dg.multiprocess_executor)
    """
    project.write({"pipelines.toml": 'definitions = "mine"\n' + DUCKDB, "mine.py": defs})
    project.cold = True  # Dagster starts processes of its own
    assert project.json("ls", "--select", "pids") == [
        {"key": "pids", "kind": "python", "deps": [], "checks": []}
    ]
    assert project.json("sync", "--select", "tag:slow")["built"] == ["pids"]
    assert len(set((project.root / "pids.txt").read_text().split())) == 2
    assert plan(project) == {}


@pytest.mark.parametrize(
    ("module", "text", "error"),
    [
        ("mine.py", "", "definitions: 'mine.py' is not the name of a module"),
        ("absent", "", "definitions: there is no module absent"),
        ("mine", "x = 1", "mine has no `defs`"),
        ("mine", "\nimport no_such_library", "mine.py:2: mine cannot be imported.*no_such_library"),
        ("mine", "def (", "mine.py:1: .*SyntaxError"),
        (
            "mine",
            "import pipelines, os\npipelines.load_definitions(os.path.dirname(__file__))",
            "which imports it",
        ),
        (
            "mine",
            "import dagster\ndefs = dagster.Definitions(resources={'tables': 1})",
            "provides the resource",
        ),
    ],
)
def test_a_bad_module_is_named(project, module, text, error):
    project.write({"pipelines.toml": f'definitions = "{module}"\n' + DUCKDB, "mine.py": text})
    with pytest.raises(UsageError, match=error):
        load_definitions(project.root)
