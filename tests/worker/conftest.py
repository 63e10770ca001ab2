import psutil
import pytest

from tests.support.dev_server import DevServer, eventually
from tests.support.project import Project
from tests.support.samples import SQLX_SETTINGS, STREAM, TABLE, column_tests, shop
from tests.worker.team import ASLEEP, BOARD_CONFIG, BOARD_FILES, CONFIG, mart, total


@pytest.fixture(scope="package")
def team(tmp_path_factory):
    files = {
        "reports/workflow_settings.yaml": SQLX_SETTINGS,
        "reports/definitions/mart.sqlx": 'config { type: "declaration", schema: "landing" }',
        "reports/definitions/total.sqlx": 'config { type: "table" } select sum(amount) n from ${ref("mart")}',
        "slow/dbt_project.yml": "name: slow\nprofile: unused\n",
        "slow/models/endless.sql": TABLE + "select sum(hash(range)) as x from range(1000000000000)",
        "slow/models/asleep.py": ASLEEP,
    }
    models = {"mart": mart(1), "s.yml": column_tests(mart=("amount", ["not_null"]))}
    config = CONFIG + STREAM + BOARD_CONFIG
    project = shop(Project(tmp_path_factory.mktemp("team")), models, config, **files, **BOARD_FILES)
    project.sql("side", "create schema raw; create table raw.events as select 1 id, 1 amount, '1' note")
    return project


@pytest.fixture(scope="package")
def dev(team):
    with DevServer(team.root) as server:
        eventually(lambda: total(team) == 30)
        eventually(lambda: [run["status"] for run in server.runs()] == ["SUCCESS"] * 2)
        yield server
        family = server.family()
    assert server.process.returncode == 0
    _, alive = psutil.wait_procs(family, timeout=10)
    assert [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
