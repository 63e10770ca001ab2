"""One `pipelines dev`, used as a person would. The tests share it, and each leaves it in good order."""

import time

import psutil
import pytest

from tests.support.dev_server import eventually
from tests.worker.team import SENSOR, add, mart, settled, total

pytestmark = pytest.mark.xdist_group("dev")


def test_new_rows_reach_the_last_table_in_a_run_of_the_sensor_that_can_be_re_executed(team, dev):
    before = total(team)
    add(team, 5)
    eventually(lambda: total(team) == before + 5)
    run = settled(dev)[0]
    assert (run["status"], run["tags"]["dagster/sensor_name"]) == ("SUCCESS", SENSOR)

    query = (
        "mutation($id: String!) { "
        "launchRunReexecution(reexecutionParams: {parentRunId: $id, strategy: ALL_STEPS}) "
        "{ __typename ... on LaunchRunSuccess { run { id } } ... on PythonError { message } } }"
    )
    again = dev.graphql(query, id=run["id"])["run"]["id"]
    assert dev.outcome(again) == "SUCCESS"
    assert f"run {again[:8]}: 3 built" in eventually(
        lambda: again[:8] in (log := dev.log.read_text()) and log
    )


def test_an_edit_needs_no_restart_and_the_ui_can_ask_for_a_full_refresh(team, dev):
    before = total(team)
    team.write({"shop/models/mart.sql": "select {{ broken"})
    add(team, 1)
    eventually(lambda: "Nothing will be built until this is fixed" in dev.log.read_text())
    assert total(team) == before  # the old manifest did not run
    team.write({"shop/models/mart.sql": mart(100)})
    eventually(lambda: total(team) == before + 100)

    team.write({"shop/models/mart.sql": mart(1)})
    assert dev.outcome(dev.materialize("db/main/mart", config={"full_refresh": True})) == "SUCCESS"
    eventually(lambda: total(team) == before + 1)


def test_switching_the_sensor_off_stops_the_fast_path(team, dev):
    dev.switch_sensor(SENSOR, on=False)
    time.sleep(2)
    before, runs = total(team), len(settled(dev))
    add(team, 7)
    time.sleep(3)
    assert (total(team), len(dev.runs())) == (before, runs)
    dev.switch_sensor(SENSOR, on=True)
    eventually(lambda: total(team) == before + 7)


def busy_process(team, dev):
    """The process that holds the file of the endless model."""
    path = str(team.root / ".pipelines/aside.duckdb")
    for process in dev.family():
        try:
            if path in [file.path for file in process.open_files()] and process.cpu_percent(1) > 20:
                return process
        except psutil.Error:
            continue
    return None


def test_a_run_can_be_cancelled_and_a_killed_worker_is_replaced(team, dev):
    run = dev.materialize("aside/main/endless")
    eventually(lambda: dev.status(run) == "STARTED" and busy_process(team, dev))
    dev.graphql("mutation($id: String!) { terminateRun(runId: $id) { __typename } }", id=run)
    assert dev.outcome(run) == "CANCELED"

    run = dev.materialize("aside/main/endless")
    eventually(lambda: dev.status(run) == "STARTED" and busy_process(team, dev)).kill()
    assert dev.outcome(run) == "FAILURE"
    before = total(team)
    add(team, 2)
    eventually(lambda: total(team) == before + 2)


def test_a_process_whose_cancelled_model_will_not_stop_is_replaced(team, dev):
    run, noted = dev.materialize("aside/main/asleep"), team.root / "asleep.pid"
    pid = int(eventually(lambda: noted.exists() and noted.read_text()))
    dev.graphql("mutation($id: String!) { terminateRun(runId: $id) { __typename } }", id=run)
    assert dev.outcome(run) == "CANCELED"
    eventually(lambda: not psutil.pid_exists(pid))
    assert f"run {run[:8]}: Cancelled." in eventually(lambda: run[:8] in (log := dev.log.read_text()) and log)
    assert team.sql("aside", "select table_name from duckdb_tables() where table_name = 'asleep'") == []
    before = total(team)
    add(team, 2)
    eventually(lambda: total(team) == before + 2)
