"""`--select`, `--exclude` and `--vars`, over a dbt project and a Dataform project that reads it."""

import json

import pytest
from dbt.cli.main import dbtRunner

from pipelines import load_definitions
from pipelines.assets.selection import command_selection, resolve_selection
from pipelines.core.errors import UsageError
from tests.support.project import Project
from tests.support.samples import ORDERS, SQLX_SETTINGS, TABLE, column_tests, names, shop
from tests.support.shop import command

MODELS = {
    "staging/stg": "select * from " + ORDERS,
    "staging/inlined": "{{ config(materialized='ephemeral', tags='hidden') }} from {{ ref('stg') }}",
    "marts/sales": "{{ config(materialized='table', tags='daily') }} from {{ ref('inlined') }}",
    "marts/refunded": "{{ config(alias='returns') }} from {{ source('raw', 'refunds') }}",
    "marts/summary": TABLE + "select {{ var('factor', 1) }} * sum(amount) as total from {{ ref('sales') }}",
    "schema.yml": """
        models:
          - name: sales
            columns: [{name: id, data_tests: [unique, {not_null: {config: {tags: slow}}}]}]
          - name: refunded
            columns: [{name: id, data_tests: [{relationships: {arguments: {to: ref('sales'), field: id}}}]}]
        exposures:
          - name: board
            type: dashboard
            url: https://example.com/board
            owner: {email: al@example.com}
            depends_on: [ref('summary'), ref('inlined')]
    """,
}
FILES = {
    "shop/profiles.yml": "unused: {target: dev, outputs: {dev: {type: duckdb}}}",
    "shop/selectors.yml": """
        selectors:
          - name: marts
            definition:
              union: [{method: path, value: models/marts}, {exclude: [{method: tag, value: daily}]}]
    """,
    "sqlx/workflow_settings.yaml": SQLX_SETTINGS + "vars: {factor: '1'}\n",
    "sqlx/definitions/sources.js": 'declare({schema: "main", name: "sales"});',
    "sqlx/definitions/out/summary.sqlx": """
        config { type: "table", tags: ["daily"], assertions: { nonNull: ["total"] } }
        SELECT ${dataform.projectConfig.vars.factor} * SUM(amount) AS total FROM ${ref("sales")}
    """,
}
SQLX = "db/reports/summary"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("selection"))
    yield shop(project, MODELS, '[projects.reports]\npath = "sqlx"\n', **FILES)
    project.close()


@pytest.fixture(scope="module")
def stock_ls(team):
    folder = str(team.root / "shop")
    where = ["--project-dir", folder, "--profiles-dir", folder, "--quiet"]
    runner = dbtRunner(dbtRunner().invoke(["parse", *where]).result)

    def ls(*options):
        listed = map(json.loads, runner.invoke(["ls", "--output", "json", *where, *options]).result)
        return {each["unique_id"] for each in listed if each["config"].get("materialized") != "ephemeral"}

    return ls


def dbt_ids(team, selection):
    steps = team.workspace.graph.steps(selection.keys | selection.checks)
    return {step.native_id for step in steps if step.tool == "dbt"}


@pytest.mark.parametrize(
    ("select", "exclude"),
    [
        ("sales", ""),
        ("stg+1 refunded", ""),
        ("2+sales", ""),
        ("@stg", ""),
        ("staging.*+,config.materialized:table", ""),
        ("source:raw.refunds+", ""),
        ("path:models/marts", "tag:slow refunded"),
        ("sales.sql", "test_name:unique"),
        ("+exposure:board", "resource_type:source"),
        ("test_type:generic", "tag:daily"),
    ],
)
def test_dbt_selects_the_same(team, stock_ls, select, exclude):
    selection = resolve_selection(team.workspace, [select], [exclude] if exclude else [])
    assert dbt_ids(team, selection) == stock_ls("-s", select, *(["--exclude", exclude] if exclude else []))


def test_a_named_selector_and_cautious_selection_are_dbts_too(team, stock_ls, monkeypatch):
    workspace = team.workspace
    assert dbt_ids(team, resolve_selection(workspace, ["selector:marts"])) == stock_ls("--selector", "marts")
    monkeypatch.setenv("DBT_INDIRECT_SELECTION", "cautious")
    for text in ("sales", "sales refunded"):
        assert dbt_ids(team, resolve_selection(workspace, [text])) == stock_ls("-s", text)


def test_selectors_reach_the_other_tools(team):
    for text, expected in {
        "sales+,package:reports": {SQLX},
        "reports.summary": {SQLX},
        "path:definitions/out": {SQLX},
        "sqlx/definitions shop/models/staging": {SQLX, "db/main/stg"},
        "tag:daily,config.materialized:table": {SQLX, "db/main/sales"},
        "tag:hidden+,tag:daily": {SQLX, "db/main/sales"},
        "db/main/stg+,tag:daily": {SQLX, "db/main/sales"},
        "returns": {"db/main/returns"},
        "refunds": {"db/raw/refunds"},
    }.items():
        assert resolve_selection(team.workspace, [text]).keys == expected, text
    assert resolve_selection(team.workspace, ["reports.summary"]).checks


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("summary+", f"several assets.*\n  db/main/summary\n  {SQLX}"),
        ("stg salse", "'salse' selects nothing. Did you mean 'sales'"),
        ("colour:red", "not a valid method"),
        ("selector:mart", "Did you mean 'marts'"),
        ("state:modified", "--state"),
        ("path:/etc", "not a selection"),
    ],
)
def test_a_mistake_is_named(team, text, says):
    with pytest.raises(UsageError, match=says):
        resolve_selection(team.workspace, [text])


def test_an_exposure_is_shown_below_what_it_reads(team):
    listed = json.loads(command(team, "ls", "--json", "-s", "exposure:board", "stg").stdout)
    assert [(each["key"], each["kind"], sorted(each["deps"])) for each in listed][1:] == [
        ("db/shop_exposures/board", "exposure", ["db/main/stg", "db/main/summary"])
    ]
    (spec,) = (s for s in load_definitions(team.root).resolve_all_asset_specs() if s.key.path[-1] == "board")
    assert (spec.owners, "https://example.com/board" in spec.description) == (["al@example.com"], True)


def test_vars_last_for_one_command(team):
    def totals():
        return [team.sql("db", f"from {schema}.summary")[0]["total"] for schema in ("main", "reports")]

    assert command(team, "sync", "--vars", "{factor: 2}").exit_code == 0
    assert totals() == [60, 60]
    assert sorted(team.sync().built) == ["db/main/summary", SQLX]
    assert totals() == [30, 30]
    with pytest.raises(UsageError, match="space after each colon"):
        command(team, "ls", "--vars", "{factor:2}")


def test_a_teams_python_and_translated_keys_are_found(project):
    python = """
        import dagster as dg

        @dg.asset(deps=[["sales", "mart"]], tags={"nightly": "", "tier": "gold"}, group_name="science")
        def forecast(): ...

        defs = dg.Definitions([forecast])
    """
    mart = "{{ config(meta={'dagster': {'asset_key': ['sales', 'mart']}}) }} from " + ORDERS
    shop(project, {"revenue": mart}, **{"selected_defs.py": python})
    config = project.root / "pipelines.toml"
    config.write_text('definitions = "selected_defs"\n' + config.read_text())
    for text in ("revenue+", "sales/mart+", "mart+", "1+forecast", 'key:"sales/mart"+'):
        assert resolve_selection(project.workspace, [text]).keys == {"forecast", "db/main/revenue"}, text
    for text in ("forecast", "tag:nightly", "tag:tier=gold", "group:science", "path:selected_defs.py"):
        assert resolve_selection(project.workspace, [text]).keys == {"forecast"}, text
    assert resolve_selection(project.workspace, ["revenue+"], ["forecast"]).keys == {"db/main/revenue"}


def test_an_excluded_check_holds_nothing_back(project):
    models = {"a": TABLE + "from " + ORDERS, "b": TABLE + "from {{ ref('a') }}"}
    assert shop(project, {**models, "schema.yml": column_tests(a=("id", ["unique"]))}).sync().ok
    project.sql("db", "insert into raw.orders values (1, 5)")
    assert not project.sync().ok
    assert command(project, "sync", "--exclude", "unique_a_id").exit_code == 0
    assert len(project.sql("db", "from b")) == 3
    assert not project.sync().ok


def test_the_default_selector_and_resource_types_apply_to_commands(project, monkeypatch):
    default = {"shop/selectors.yml": "selectors: [{name: usual, default: true, definition: a}]"}
    models = {"a": "select 1 as id", "b": "select 2 as id", "schema.yml": column_tests(a=("id", ["unique"]))}
    workspace = shop(project, models, **default).workspace
    usual = command_selection(workspace, [], [], None)
    assert (names(usual.keys), names(usual.checks)) == (["a"], ["a:unique_a_id"])
    assert names(command_selection(workspace, ["b"], [], None).keys) == ["b"]
    monkeypatch.setenv("DBT_EXCLUDE_RESOURCE_TYPES", "test")
    assert not command_selection(workspace, [], [], None).checks
