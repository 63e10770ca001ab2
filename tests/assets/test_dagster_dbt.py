"""What a team brings along from dagster-dbt."""

import dagster as dg
import pytest
from dagster_dbt import DagsterDbtTranslator, DagsterDbtTranslatorSettings

from pipelines import PipelinesComponent, load_definitions
from pipelines.assets.selection import resolve_selection
from pipelines.core.errors import UsageError
from pipelines.resources import Tables
from tests.support.samples import ORDERS, STREAM, TABLE, shop

SOURCES = """
    sources:
      - name: raw
        tables: [{name: orders, config: {meta: {dagster: {asset_key: [ingest, load]}}}}]
"""
DESCRIBED = """
    models:
      - name: mart
        config: {meta: {dagster: {asset_key: [sales, mart], auto_materialize_policy: {type: eager}}}}
        columns: [{name: id, data_tests: [unique]}]
"""
MODELS = {
    "sources.yml": SOURCES,
    "s.yml": DESCRIBED,
    "mart": TABLE + "select id from " + ORDERS,
    "plain": TABLE + "select id from {{ ref('mart') }}",
}


class Prefixing(DagsterDbtTranslator):
    def get_asset_key(self, props):
        return super().get_asset_key(props).with_prefix("acme")

    def get_group_name(self, props):
        return "finance"

    def get_automation_condition(self, props):
        return dg.AutomationCondition.on_cron("@daily") if props["name"] == "plain" else None


class Partitioning(DagsterDbtTranslator):
    def get_partitions_def(self, props):
        return dg.DailyPartitionsDefinition("2024-01-01")


class Colliding(DagsterDbtTranslator):
    def get_asset_key(self, props):
        return dg.AssetKey("one" if props["resource_type"] == "model" else "source")


def specs(definitions):
    return {spec.key.to_user_string(): spec for spec in definitions.resolve_all_asset_specs()}


def test_meta_and_translators_give_keys_and_the_state_outlives_them(project):
    shop(project, MODELS, STREAM)

    @dg.asset(key=["ingest", "load"])
    def load(tables: Tables) -> None:
        tables.execute("db", "insert into raw.orders values (3, 0)")

    job = dg.define_asset_job("all", dg.AssetSelection.assets(load).downstream())
    merged = dg.Definitions.merge(load_definitions(project.root), dg.Definitions([load], jobs=[job]))
    result = merged.resolve_job_def("all").execute_in_process()
    events = [event.asset_key.to_user_string() for event in result.get_asset_materialization_events()]
    assert events == ["ingest/load", "sales/mart", "db/main/plain"]
    assert [check.asset_key.path for check in result.get_asset_check_evaluations()] == [["sales", "mart"]]
    assert project.sql("db", "select count(*) as n from plain") == [{"n": 3}]
    mart = specs(merged)["sales/mart"]
    assert mart.auto_materialize_policy == dg.AutoMaterializePolicy.eager()
    [reference] = mart.metadata["dagster/code_references"].code_references
    assert reference.file_path == str(project.root / "shop/models/mart.sql")

    assert resolve_selection(project.workspace, ["sales/mart+"]).keys == {"db/main/mart", "db/main/plain"}

    translated = load_definitions(project.root, translator=Prefixing())
    assert specs(translated).keys() == {"acme/ingest/load", "acme/sales/mart", "acme/plain"}
    plain = specs(translated)["acme/plain"]
    assert (plain.group_name, plain.automation_condition) == (
        "finance",
        dg.AutomationCondition.on_cron("@daily"),
    )
    sync = {"ops": {"pipelines": {"config": {"only_outdated": True}}}}
    result = translated.resolve_implicit_global_asset_job_def().execute_in_process(sync)
    assert (result.success, result.get_asset_materialization_events()) == (True, [])

    context = dg.ComponentTree.for_test().load_context
    yaml = f"{{path: {project.root}, translator: {__name__}.Prefixing}}"
    assert (
        specs(PipelinesComponent.resolve_from_yaml(yaml).build_defs(context)).keys()
        == specs(translated).keys()
    )

    for translator, error in [
        (Partitioning(), r"mart\.sql: Partitioning gives it partitions"),
        (Colliding(), "give the Dagster key one to two tables"),
        (
            DagsterDbtTranslator(DagsterDbtTranslatorSettings(enable_asset_checks=False)),
            "enable_asset_checks",
        ),
        (Prefixing, "Pass an instance"),
    ]:
        with pytest.raises(UsageError, match=error):
            load_definitions(project.root, translator=translator)

    project.write({"shop/models/s.yml": DESCRIBED.replace("asset_key", "asset_keys")})
    with pytest.raises(
        UsageError, match=r"mart\.sql: mart: meta\.dagster\.asset_keys cannot be.*'asset_key'"
    ):
        load_definitions(project.root)
    assert "acme/mart" in specs(load_definitions(project.root, translator=Prefixing()))
