"""`load_definitions`, merged by hand with a team's own definitions."""

import threading

import dagster as dg
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import create_execution_plan, execute_run
from dagster._core.execution.plan.state import KnownExecutionState
from dagster._core.storage.tags import RESUME_RETRY_TAG

from pipelines import load_definitions
from pipelines.assets.instance import open_instance
from pipelines.dagster_internals.definitions import is_standard
from pipelines.resources import Tables
from pipelines.sensors.heartbeat import beat, offered_sensors
from tests.support.samples import ORDERS, STREAM, TABLE, column_tests, shop

REFUNDS = "{{ source('raw', 'refunds') }}"
APPEND = "{{ config(materialized='incremental') }}\n"
MERGE = "{{ config(materialized='incremental', unique_key='id') }}\n"


def key(name):
    return dg.AssetKey(["db", "raw" if name in ("orders", "refunds") else "main", name])


def merged(project, *assets, sources="watched", **others):
    return dg.Definitions.merge(
        load_definitions(project.root, sources=sources), dg.Definitions(assets, **others)
    )


def materialize(definitions, config=None, **options):
    job = definitions.resolve_implicit_global_asset_job_def()
    return job.execute_in_process(config, raise_on_error=False, **options)


def made(result):
    return sorted(event.asset_key.path[-1] for event in result.get_asset_materialization_events())


def ids(project, table):
    return [row["id"] for row in project.sql("db", f"select id from {table} order by id")]


def copier(source):
    """An asset that writes raw.refunds, which fails while the table `broken` exists."""

    @dg.asset(key=key("refunds"), deps=[key(source)])
    def refunds(tables: Tables) -> None:
        assert not tables.query("db", "from duckdb_tables() where table_name = 'broken'")
        tables.execute("db", f"create or replace table raw.refunds as select id from {source}")

    return refunds


def test_a_run_split_around_a_python_asset_is_still_one_run(project):
    related = {"relationships": {"arguments": {"to": "ref('after')", "field": "id"}}}
    models = {
        "before": MERGE + "select id from " + ORDERS,
        "after": MERGE + "select id from " + REFUNDS,
        "beside": TABLE + "select id from {{ ref('before') }}",
        "s.yml": column_tests(before=("id", [related])),
    }
    shop(project, models)
    definitions = merged(project, copier("before"))
    assert materialize(definitions).success

    # The relationship holds only once the asset between its two tables has run.
    project.sql("db", "delete from raw.orders where id = 1; insert into raw.orders values (3, 0)")
    result = materialize(definitions, {"ops": {"pipelines": {"config": {"full_refresh": True}}}})
    assert (result.success, [check.passed for check in result.get_asset_check_evaluations()]) == (
        True,
        [True],
    )
    assert ids(project, "before") == ids(project, "after") == [2, 3]

    project.sql("db", "create table broken (id int)")
    result = materialize(definitions)
    assert (result.success, made(result)) == (False, ["before", "beside"])


def test_a_failure_stops_only_its_dependants_and_a_retry_repeats_nothing(project):
    models = {
        "history": APPEND + "select id from " + ORDERS,
        "priced": TABLE + "select id, rate from {{ ref('history') }}, raw.rates",
        "refunded": TABLE + "select id from " + REFUNDS,
    }
    shop(project, models)
    calls = []

    def reader(name, *tables):
        return dg.asset(name=name, deps=[*map(key, tables)])(lambda: calls.append(name))

    @dg.asset(key=key("refunds"))
    def loader() -> None:
        calls.append("loader")
        assert calls.count("loader") > 1

    assets = [loader, reader("of_history", "history"), reader("of_both", "history", "priced")]
    retrying = dg.define_asset_job("retrying", op_retry_policy=dg.RetryPolicy(max_retries=1))
    definitions = merged(project, *assets, jobs=[retrying], executor=dg.in_process_executor)
    job = definitions.resolve_implicit_global_asset_job_def()
    with open_instance(project.workspace.config) as instance:
        first = materialize(definitions, instance=instance)
        assert (first.success, made(first)) == (False, ["history", "of_history"])

        project.sql("db", "create table raw.rates as select 5 as rate")
        steps, known = KnownExecutionState.build_resume_retry_reexecution(instance, first.dagster_run)
        plan = create_execution_plan(job, None, steps, known)
        lineage = {
            "parent_run_id": first.run_id,
            "root_run_id": first.run_id,
            "tags": {RESUME_RETRY_TAG: "true"},
        }
        retry = instance.create_run_for_job(job, execution_plan=plan, **lineage)
        assert execute_run(InMemoryJob(job), retry, instance).success
    assert sorted(calls) == ["loader", "loader", "of_both", "of_history"]
    assert ids(project, "history") == ids(project, "priced") == [1, 2]

    project.sql("db", "drop table raw.rates")
    result = definitions.resolve_job_def("retrying").execute_in_process(raise_on_error=False)
    assert result.retry_attempts_for_node("pipelines") == 1
    assert ids(project, "history") == [1, 1, 2, 2]


class Daemon:
    def __init__(self, definitions, instance):
        self.repository, self.instance = definitions.get_repository_def(), instance

    def tick(self, name="db_raw_orders"):
        """Executes what the sensor asks for, and returns the names of the assets that were materialized."""
        context = dg.build_sensor_context(instance=self.instance, repository_def=self.repository)
        for request in self.repository.get_sensor_def(name).evaluate_tick(context).run_requests:
            job = self.repository.get_job("__ASSET_JOB").get_subset(
                asset_selection=set(request.asset_selection),
                asset_check_selection=set(request.asset_check_keys),
            )
            options = {"instance": self.instance, "tags": request.tags, "raise_on_error": False}
            return made(job.execute_in_process(request.run_config, **options))
        return None


def test_a_sensor_runs_the_asset_between_two_models_and_keeps_it_from_the_worker(project, monkeypatch):
    models = {
        "before": TABLE + "select id from " + ORDERS,
        "after": TABLE + f"select id from {ORDERS} join {REFUNDS} using (id)",
        "last": TABLE + "select id from " + REFUNDS,
    }
    shop(project, models, STREAM)
    with open_instance(project.workspace.config) as instance:
        beat(instance, "", "a worker")
        daemon = Daemon(merged(project, copier("before")), instance)
        assert daemon.tick() == ["after", "before", "last", "refunds"]
        assert (daemon.tick(), offered_sensors(instance, "", ["db_raw_orders"])) == (None, set())

        project.sql("db", "insert into raw.orders values (3, 0); create table broken (id int)")
        assert daemon.tick() == ["before"]
        assert daemon.tick() is None  # `after` is out of date, but it waits for the failed asset
        project.sql("db", "drop table broken")
        monkeypatch.setattr("pipelines.sensors.merged._RETRY_SECONDS", 0)
        assert daemon.tick() == ["after", "last", "refunds"]
        assert (ids(project, "after"), ids(project, "last"), daemon.tick()) == ([1, 2, 3], [1, 2, 3], None)

        Daemon(load_definitions(project.root), instance).tick()
        assert offered_sensors(instance, "", ["db_raw_orders"]) == {"db_raw_orders"}

    plain = load_definitions(project.root)
    hook = dg.success_hook(name="noted")(lambda context: None)
    hooked = [each.with_hooks({hook}) for each in plain.assets if isinstance(each, dg.AssetsDefinition)]
    assert not is_standard(dg.Definitions(hooked).get_repository_def())
    assert not is_standard(merged(project, executor=dg.multiprocess_executor).get_repository_def())


def test_conditions_fire_behind_a_view_and_an_owned_stream_gets_no_event_of_ours(project, monkeypatch):
    monkeypatch.setattr("pipelines.sensors.staleness.stopped_sensors", lambda *_: {"db_raw_orders"})
    shop(project, {"shown": "select id from " + ORDERS}, STREAM)
    loader = dg.asset(key=key("orders"))(lambda: None)
    export = dg.asset(name="export", deps=[key("shown")], automation_condition=dg.AutomationCondition.eager())
    definitions = merged(project, loader, export(lambda: None), sources="none")
    dg.Definitions.validate_loadable(definitions)
    assert key("refunds") not in definitions.resolve_all_asset_keys()  # though no model reads it
    with open_instance(project.workspace.config) as instance:
        daemon, cursor = Daemon(definitions, instance), None

        def is_requested():
            nonlocal cursor
            daemon.tick()
            daemon.tick("source_freshness")  # which takes the stream's sensor to be off
            daemon.tick("new_data_behind_views")
            result = dg.evaluate_automation_conditions(definitions, instance, cursor=cursor)
            cursor = result.cursor
            return bool(result.total_requested)

        materialize(definitions, instance=instance)
        project.sql("db", "insert into raw.orders values (3, 0)")
        assert not is_requested()
        assert len(instance.fetch_materializations(key("orders"), limit=5).records) == 1
        materialize(definitions, instance=instance, asset_selection=[key("orders")])
        assert (is_requested(), is_requested()) == (True, False)


def test_partitions_are_refused_and_each_engine_is_a_pool(project):
    transfer = '[engines.far]\ntype = "duckdb"\n[transfers."far/landing/mart"]\nfrom = "db/main/mart"\n'
    shop(project, {"mart": TABLE + "select 1 as id"})
    days = dg.DailyPartitionsDefinition("2024-01-01")
    definitions = load_definitions(project.root, sources="none")
    assert definitions.resolve_asset_graph().get(key("mart")).pools == {"db"}
    by_day = definitions.map_asset_specs(func=lambda spec: spec.replace_attributes(partitions_def=days))
    result = materialize(by_day, partition_key="2024-01-02")
    [failure] = result.get_step_failure_events()
    assert ("Remove its partitions_def" in failure.step_failure_data.error.message, made(result)) == (
        True,
        [],
    )

    project.write({"pipelines.toml": (project.root / "pipelines.toml").read_text() + transfer})
    with open_instance(project.workspace.config) as instance:
        slots, waited = instance.event_log_storage, threading.Event()
        slots.set_concurrency_slots("far", 1)
        slots.claim_concurrency_slot("far", "another run", "step")

        def release(entry):
            if "Waiting for a slot in the pool far" in entry.user_message:
                waited.set()
                slots.free_concurrency_slots_for_run("another run")

        run_id = "0b0f7a52-6f0e-4f0a-9d55-1d1f6b6a7c11"
        instance.add_event_listener(run_id, release)
        assert materialize(load_definitions(project.root), instance=instance, run_id=run_id).success
        assert (waited.is_set(), slots.get_concurrency_info("far").active_slot_count) == (True, 0)
