"""Windows as Dagster's partitions, and as the commands show them."""

import dagster as dg
import pytest
from dagster._core.storage.partition_status_cache import AssetPartitionStatus

from pipelines import load_definitions
from pipelines.assets.instance import open_instance
from pipelines.sensors.recovery import decide_after_fix
from pipelines.sensors.run_requests import AUTOMATIC_TAG
from pipelines.worker.history import prune
from tests.support.windows import DAYS, EVENTS, NOT_NULL, Windows, day

DAILY = dg.AssetKey(["db", "mart", "daily"])
EVERY = [day(ago) for ago in range(DAYS, -1, -1)]


@pytest.fixture
def team(project):
    team = Windows(project, {"type": "duckdb", "path": "db.duckdb"})
    team.config["schedules"] = {"nightly": {"cron": "0 3 * * *", "select": "*"}}
    team.write({"shop/models/daily.yml": NOT_NULL})
    team.models(
        daily=team.microbatch(),
        monthly=team.microbatch("select * from {{ ref('daily') }}", batch_size="month"),
        total="{{ config(materialized='table') }} select count(*) as n from {{ ref('daily') }}",
        plain=f"{{{{ config(materialized='table') }}}} select * from {EVENTS}",
    )
    team.add((1, 5), (2, 4), (3, 3))
    return team


def statuses(instance, definitions):
    partitions = definitions.resolve_asset_graph().get(DAILY).partitions_def
    found = instance.get_status_by_partition(DAILY, EVERY, partitions)
    return "".join({None: ".", AssetPartitionStatus.FAILED: "x"}.get(found[key], "#") for key in EVERY)


def in_range(first, last):
    return {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last}


def test_a_partition_is_marked_when_its_rows_are_built(team):
    seen = []

    @dg.asset(deps=[DAILY], partitions_def=dg.DailyPartitionsDefinition(day(DAYS), end_offset=1))
    def report(context):
        seen.append(context.asset_partition_keys_for_input("db_mart_daily"))

    definitions = dg.Definitions.merge(load_definitions(team.project.root), dg.Definitions([report]))
    job = definitions.resolve_implicit_global_asset_job_def()
    assert definitions.resolve_asset_graph().get(DAILY).backfill_policy == dg.BackfillPolicy.single_run()
    team.sql("update raw.events set amount = null where id = 2")
    with dg.instance_for_test() as instance:

        def run(job, **options):
            return job.execute_in_process(instance=instance, raise_on_error=False, **options).success

        assert not run(job, asset_selection=[DAILY], tags=in_range(day(5), day(3)))
        assert (statuses(instance, definitions), team.ids("daily")) == (".#x#...", [1, 3])
        team.sql("update raw.events set amount = 1")
        assert run(job, asset_selection=[DAILY, report.key], partition_key=day(4))
        assert (statuses(instance, definitions), seen) == (".###...", [[day(4)]])
        assert run(definitions.resolve_job_def("nightly_job"))
        assert (statuses(instance, definitions), team.sql("from mart.total")) == ("#######", [(3,)])

        team.add((4, 6, "null"))
        team.sql("delete from raw.events where id = 1")
        assert not run(definitions.resolve_job_def("nightly_job"))
        assert statuses(instance, definitions) == "x######"
        observed = instance.fetch_observations(
            dg.AssetRecordsFilter(DAILY, asset_partitions=[day(5)]), 5
        ).records
        assert ["fewer rows" in each.asset_observation.description for each in observed] == [True]


def test_the_commands_name_windows_and_refuse_bad_ranges(team):
    project = team.project
    team.sync()
    team.add((4, 5))
    team.sql("delete from raw.events where id = 3")
    plan = project.json("plan", "--select", "daily+")
    assert {entry["key"]: entry.get("windows") for entry in plan["build"]} == {
        "db/mart/daily": [day(5)],
        "db/mart/monthly": [day(5)[:7]],
        "db/mart/total": None,
    }
    [note] = plan["notes"]
    assert f"1 window ({day(3)}): kept" in note["note"]
    assert f"--from {day(3)} --to {day(2)}" in note["note"]

    assert project.json("plan", "--from", day(2))["notes"] == plan["notes"]  # no backfill is unfinished

    done = project.cli("build", "--from", day(5), "--to", day(2))
    assert "3/3 windows of db/mart/daily" in done.stderr
    assert (team.ids("daily"), team.sql("from mart.total")) == ([1, 2, 4], [(3,)])
    with open_instance(project.workspace.config) as instance:
        assert len(instance.get_runs()) == 1
        assert instance.get_materialized_partitions(DAILY) == {day(5), day(4), day(3)}

    team.sql("delete from raw.events where id = 2")
    assert project.json("plan", "--select", "daily+")["build"] == []
    refused = project.cli("build", "--select", "plain", "--from", day(5), status=2)
    assert "db/mart/plain has no time windows" in refused.stderr
    assert (
        "No window is in that range"
        in project.cli("build", "-s", "daily", "--to", day(DAYS), status=2).stderr
    )


def test_pruning_keeps_each_partitions_run_and_each_failed_window_is_one_alert(team):
    workspace = team.project.workspace
    job = load_definitions(team.project.root).resolve_implicit_global_asset_job_def()
    with open_instance(workspace.config) as instance:

        def run():
            return job.execute_in_process(
                instance=instance,
                asset_selection=[DAILY],
                raise_on_error=False,
                tags={AUTOMATIC_TAG: "true"},
                run_config={"ops": {"pipelines": {"config": {"only_outdated": True}}}},
            )

        for id_ in (4, 5, 6):
            team.add((id_, 2))
            assert run().success
        prune(instance, workspace.graph, 0)
        assert (len(instance.get_runs()), instance.get_materialized_partitions(DAILY)) == (2, set(EVERY))

        team.add((7, 5, "null"), (8, 4))
        assert not run().success
        assert not decide_after_fix(instance, workspace, ["db/mart/daily"], lambda *_: ()).request
        team.add((9, 3, "null"))
        assert decide_after_fix(instance, workspace, ["db/mart/daily"], lambda *_: ()).request
        assert (run().success, run().success) == (False, True)  # one alert for each window
