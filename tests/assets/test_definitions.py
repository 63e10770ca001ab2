import dagster as dg
import pytest

from pipelines import load_definitions
from pipelines.core.errors import UsageError
from pipelines.resources import DuckDBResource
from tests.support.samples import ORDERS, STREAM, TABLE, column_tests, shop

DESCRIBED = """
models:
  - name: mart
    description: All ``` orders.
    config: {tags: [nightly, "two words"], meta: {dagster: {group: finance}}}
    columns: [{name: id, description: The order., data_tests: [unique]}]
"""
NIGHTLY = '[schedules.nightly]\ncron = "0 3 * * *"\ntimezone = "America/New_York"\nselect = "tag:nightly"\n'
MART = dg.AssetKey(["db", "main", "mart"])


def materialize(definitions, **options):
    job = definitions.resolve_implicit_global_asset_job_def()
    return job.execute_in_process(raise_on_error=False, **options)


def test_what_the_ui_shows_of_an_asset_and_of_a_failed_check(project):
    shop(
        project,
        {"mart": TABLE + "select 1 as id from " + ORDERS, "s.yml": DESCRIBED},
        STREAM + 'stale_after = "10m"',
    )
    definitions = load_definitions(project.root)
    specs = {spec.key: spec for spec in definitions.resolve_all_asset_specs()}
    assert specs[MART].description == "All ``` orders."
    assert specs[MART].metadata["sql"].value.startswith("```sql\n")
    assert (specs[MART].kinds, specs[MART].group_name) == ({"dbt", "duckdb"}, "finance")
    assert specs[dg.AssetKey(["db", "raw", "orders"])].freshness_policy.fail_window.seconds == 600

    result = materialize(definitions, asset_selection=[MART])
    metadata = result.get_asset_materialization_events()[0].materialization.metadata
    assert metadata["dagster/row_count"].value == 2
    assert metadata["dagster/column_schema"].value.columns == [dg.TableColumn("id", "INTEGER", "The order.")]
    [check] = result.get_asset_check_evaluations()
    assert (result.success, check.passed, check.metadata["failing_rows"].value) == (False, False, 1)
    assert check.metadata["sample"].records[0].data == {"unique_field": "1", "n_records": "2"}


def test_it_merges_with_python_assets_before_between_and_after(project):
    models = {
        "mart": TABLE + "select * from " + ORDERS,
        "counted": TABLE + "select count(*) as n from {{ source('raw', 'refunds') }}",
        "s.yml": column_tests(mart=("id", ["unique"])),
    }
    shop(project, models)
    seen = []

    @dg.asset(key=["db", "raw", "refunds"], deps=[MART])
    def refunds(db: DuckDBResource):
        db.execute("insert into raw.refunds select id from mart where id > $least", {"least": 0})

    @dg.asset(deps=[["db", "main", "counted"]])
    def report(db: DuckDBResource):
        seen.extend(db.query("from counted"))

    resources = {"db": DuckDBResource(path=str(project.root / ".pipelines/db.duckdb"))}
    merged = dg.Definitions.merge(
        load_definitions(project.root), dg.Definitions([refunds, report], resources=resources)
    )
    assert materialize(merged).success
    assert seen == [{"n": 2}]


def test_tables_with_awkward_names_are_assets(project):
    aliases = {"a": "one-two", "b": "one_two", "c": "größe 1"}
    shop(
        project, {name: f"{{{{ config(alias='{alias}') }}}} select 1 as x" for name, alias in aliases.items()}
    )
    events = materialize(load_definitions(project.root)).get_asset_materialization_events()
    assert {event.asset_key.path[-1] for event in events} == set(aliases.values())


def test_schedules_run_their_selection_or_look_for_drift(project):
    new = "{% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}"
    mart = f"{{{{ config(materialized='incremental') }}}} select id from {ORDERS} {new}"
    schedules = NIGHTLY + 'full_refresh = true\n[schedules.drift]\ncron = "@daily"\ndrift = true\n'
    shop(project, {"mart": mart, "other": "select 1 as x", "s.yml": DESCRIBED}, schedules).build()
    project.sql("db", "insert into raw.orders values (0, 0)")
    project.sync()
    repository = load_definitions(project.root).get_repository_def()

    def run(name):
        schedule = repository.get_schedule_def(name)
        [request] = schedule.evaluate_tick(dg.build_schedule_context(repository_def=repository)).run_requests
        return repository.get_job(schedule.job_name).execute_in_process(
            request.run_config, raise_on_error=False
        )

    assert [(c.check_name, c.passed) for c in run("drift").get_asset_check_evaluations()] == [
        ("matches_rebuild", False)
    ]
    assert [event.asset_key for event in run("nightly").get_asset_materialization_events()] == [MART]
    assert run("drift").success


@pytest.mark.parametrize(
    ("old", "new"), [("0 3", "61 3"), ("New_York", "Old_York"), ("tag:nightly", "tag:x")]
)
def test_a_bad_schedule_is_named(project, old, new):
    shop(project, {"mart": "select 1 as id", "s.yml": DESCRIBED}, NIGHTLY.replace(old, new))
    with pytest.raises(UsageError, match=r"pipelines\.toml: schedules\.nightly"):
        load_definitions(project.root)
