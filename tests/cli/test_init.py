import codecs
import dataclasses
import re
import tomllib
from importlib import import_module

import pytest

from pipelines.cli.scaffold.adopt import example_files
from pipelines.config.registry import engine_spec
from pipelines.core.errors import UsageError
from pipelines.workspace import load_config
from tests.support.project import Project
from tests.support.shop import FILES, command

PROFILES = """
    shop:
      target: dev
      outputs:
        dev: {type: duckdb, path: shop.duckdb, schema: dbt_al}
        production:
          type: postgres
          host: "{{ env_var('DB_HOST', 'db.internal') }}"
          port: "{{ env_var('DB_PORT', '5433') | as_number }}"
          user: "svc_{{ env_var('TEAM') }}"
          pass: hunter2
          database: analytics
          schema: sales
          made_up: hunter3
"""


@pytest.fixture(autouse=True)
def at_home(project, tmp_path, monkeypatch):
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path)
    monkeypatch.delenv("DBT_PROFILES_DIR", raising=False)
    monkeypatch.chdir(project.root)


def written(project):
    return tomllib.loads((project.root / "pipelines.toml").read_text())


def test_projects_are_found_joined_and_build(project):
    project.write(
        {
            **FILES,
            "dbt/profiles.yml": "shop: {outputs: {dev: {type: duckdb, path: a.duckdb, schema: sales}}}",
            "dbt/dbt_packages/utils/dbt_project.yml": "name: utils",
            "dbt/integration_tests/dbt_project.yml": "name: inner",
            "sqlx/node_modules/x/dataform.json": "{}",
        }
    )
    command(project, "init")
    config = written(project)
    assert config["engines"] == {"warehouse": {"type": "duckdb", "path": "dbt/a.duckdb"}}
    assert config["env"] == {"prod": {"engines": {"warehouse": {"type": "bigquery", "project": "shop"}}}}
    assert "pipelines.location" in (project.root / "workspace.yaml").read_text()
    project.sql("warehouse", "CREATE SCHEMA raw; CREATE TABLE raw.orders AS SELECT 1 AS id, 20 AS amount")
    assert project.build().ok
    assert project.sql("warehouse", "FROM reports.revenue") == [{"total": 20}]


def test_the_prod_overlay_comes_from_the_profile_without_its_secrets(project, tmp_path):
    project.write({"dbt_project.yml": "name: shop\nprofile: shop", "../.dbt/profiles.yml": PROFILES})
    said = command(project, "init").stdout
    assert "hunter" not in said + (project.root / "pipelines.toml").read_text()
    assert "made_up" in said

    assert load_config(project.root, environ={}).engines["warehouse"].type == "duckdb"
    config = load_config(project.root, "prod", {"SHOP_PASSWORD": "pw-of-the-shop", "SHOP_USER": "svc_a"})
    engine, models = config.engines["warehouse"], config.projects["team"]
    assert (engine.host, engine.port, engine.user, engine.dbname) == (
        "db.internal",
        5433,
        "svc_a",
        "analytics",
    )
    assert engine.password.get_secret_value() == "pw-of-the-shop"
    assert (models.path, models.target_schema, models.target) == (project.root, "sales", "production")


@pytest.mark.parametrize(
    ("output", "secret"),
    [
        (
            "{type: bigquery, project: p, keyfile_json: {private_key: hunter2}}",
            "keyfile_json",
        ),
        ("{type: rockset, api_server: example.com, api_key: hunter2}", "api_key"),
        ("""{type: risingwave, host: h, password: "{{ env_var('PW', 'hunter2') }}"}""", "password"),
    ],
)
def test_no_kind_of_secret_is_copied(project, output, secret):
    project.write(
        {"dbt_project.yml": "profile: shop", "profiles.yml": f"shop:\n  outputs:\n    prod: {output}"}
    )
    command(project, "init")
    assert written(project)["env"]["prod"]["engines"]["warehouse"][secret].keys() == {"env"}
    assert "hunter" not in (project.root / "pipelines.toml").read_text()


def test_the_local_engine_keeps_the_settings_of_its_profile(project):
    settings = """{TimeZone: "{{ env_var('ZONE', 'America/New_York') }}"}"""
    project.write(
        {
            "dbt_project.yml": "name: shop\nprofile: shop",
            "profiles.yml": f"shop:\n  outputs:\n    dev: {{type: duckdb, settings: {settings}}}",
            "models/sales.sql": "select strftime(timestamptz '2024-03-01 02:00:00+00', '%d') as day",
        }
    )
    command(project, "init")
    assert project.build().ok
    assert project.sql("warehouse", "from sales") == [{"day": "29"}]


@pytest.mark.parametrize(
    ("keys", "carried"),
    [
        ("extensions: [json, {name: h3, repo: community}]", ["json", {"name": "h3", "repo": "community"}]),
        ("""extensions: ["{{ env_var('EXTENSION', 'json') }}"]""", ["json"]),
        ("settings: {allowed_paths: [a], s3_region: null}", {"allowed_paths": "['a']"}),
        ("settings: {a: 1}, config_options: {memory_limit: 1GB}", {"a": 1, "memory_limit": "1GB"}),
        ("settings: {S3_SECRET_ACCESS_KEY: hunter2}", {"S3_SECRET_ACCESS_KEY": "from-a-variable"}),
        ("settings: {s3_access_key_id: hunter2}", {"s3_access_key_id": "from-a-variable"}),
        ("settings: {azure_connection_string: Key=hunter2}", {"azure_connection_string": "from-a-variable"}),
        ("settings: {http_proxy: 'http://al:hunter2@localhost:1'}", {"http_proxy": "from-a-variable"}),
        ("secrets: [{type: s3, secret: hunter2}]", [{"type": "s3", "secret": "from-a-variable"}]),
        ("filesystems: [{fs: s3, key: hunter2}]", [{"fs": "s3", "key": "from-a-variable"}]),
        (
            "attach: [{path: 'host=db password=hunter2', type: postgres, secret: pg}]",
            [{"path": "from-a-variable", "type": "postgres", "secret": "pg", "read_only": False}],
        ),
        ("external_root: 's3://lake/out'", "s3://lake/out"),
        ("threads: 3, keep_open: true, database: memory", 3),
    ],
)
def test_a_duckdb_profile_is_carried_over_without_its_secrets(project, keys, carried):
    prod = "{type: postgres, host: localhost, user: al, dbname: shop}"
    profile = f"shop: {{outputs: {{dev: {{type: duckdb, {keys}}}, prod: {prod}}}}}"
    project.write({"dbt_project.yml": "profile: shop", "profiles.yml": profile})
    said = command(project, "init").stdout
    assert "hunter" not in said + (project.root / "pipelines.toml").read_text()
    variables = dict.fromkeys(re.findall(r"set the variable (\w+)", said), "from-a-variable")
    engine = load_config(project.root, environ=variables).engines["warehouse"]
    assert getattr(engine, keys.split(":")[0]) == carried
    assert load_config(project.root, "prod").engines["warehouse"].type == "postgres"


@pytest.mark.parametrize(
    ("keys", "more", "named"),
    [
        ("disable_transactions: true", "", "disable_transactions"),
        ("path: a.duckdb, database: crm", "", "database"),
        ("path: 'md:shop?motherduck_token=hunter2'", "", "'path' to md:,"),
        ("config_options: {allow_unsigned_extensions: true}", "", "allow_unsigned_extensions"),
        ("path: a.duckdb", "config: {use_colors: false, warn_error: true}", "sets warn_error"),
    ],
)
def test_a_profile_key_that_cannot_be_honoured_is_refused(project, keys, more, named):
    profile = f"shop: {{outputs: {{dev: {{type: duckdb, {keys}}}}}}}\n{more}"
    project.write({"dbt_project.yml": "profile: shop", "profiles.yml": profile})
    with pytest.raises(UsageError, match=named):
        command(project, "init")
    assert not (project.root / "pipelines.toml").exists()


@pytest.mark.parametrize("adapter", ["duckdb", "postgres", "risingwave", "bigquery"])
def test_every_key_of_an_adapter_is_taken_or_refused(adapter):
    settings, credentials = (
        engine_spec(adapter).settings,
        import_module(f"dbt.adapters.{adapter}").Plugin.credentials,
    )
    keys = settings.from_dbt_target({field.name: None for field in dataclasses.fields(credentials)})
    assert keys.keys() <= {
        *settings.model_fields,
        *settings.aliases,
        *settings.unsupported_dbt_keys,
        "schema",
    }


def test_projects_that_share_an_engine_keep_the_keys_of_both_profiles(project):
    for name in "ab":
        keys = f"""path: "{{{{ env_var('FILE', '../db.duckdb') }}}}", attach: [{{path: {name}.db}}]"""
        profile = f"shop: {{outputs: {{dev: {{type: duckdb, {keys}}}, prod: {{type: duckdb}}}}}}"
        project.write({f"{name}/dbt_project.yml": "profile: shop", f"{name}/profiles.yml": profile})
    command(project, "init")
    engine = load_config(project.root).engines["warehouse"]
    assert [each["path"] for each in engine.attach] == [f"{project.root}/a/a.db", f"{project.root}/b/b.db"]
    assert engine.path == project.root / "db.duckdb"
    assert load_config(project.root, "prod").engines["warehouse"].path.name == "production.duckdb"


def test_a_production_target_with_no_adapter_does_not_become_the_local_file(project, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", "hunter2")
    profile = "shop: {outputs: {dev: {type: duckdb}, prod: {type: oracle, password: hunter2}}}"
    project.write({"dbt_project.yml": "profile: shop", "profiles.yml": profile})
    command(project, "init")
    assert load_config(project.root).engines["warehouse"].type == "duckdb"
    assert "hunter2" not in (project.root / "pipelines.toml").read_text()
    with pytest.raises(UsageError, match=r"unknown type 'oracle'.* install the package dbt-oracle"):
        load_config(project.root, "prod")


def test_projects_on_different_warehouses_get_different_engines(project):
    project.write({**FILES, "dbt/profiles.yml": PROFILES})
    command(project, "init")
    assert {name: table["type"] for name, table in written(project)["env"]["prod"]["engines"].items()} == {
        "warehouse": "postgres",
        "sqlx": "bigquery",
    }


@pytest.mark.parametrize(
    ("outputs", "dialect", "note"),
    [
        ("{dev: {type: bigquery, project: p}}", "bigquery", "is translated from bigquery"),
        ("{dev: {type: duckdb}, prod: {type: bigquery, project: p}}", "duckdb", ""),
        ("{prod: {type: postgres, host: h}}", None, "is not translated"),
    ],
)
def test_init_says_what_becomes_of_a_projects_sql(project, outputs, dialect, note):
    project.write({"dbt_project.yml": "profile: shop", "profiles.yml": f"shop: {{outputs: {outputs}}}"})
    said = command(project, "init").stdout
    assert (note in said, "translated" in said) == (True, bool(note))
    assert written(project)["projects"]["team"].get("dialect") == dialect


def test_a_postgres_project_divides_and_sorts_as_in_production_and_each_run_warns(project):
    project.write(
        {
            "dbt_project.yml": "name: shop\nprofile: shop",
            "profiles.yml": "shop: {outputs: {prod: {type: postgres, host: 127.0.0.1}}}",
            "models/m.sql": "select 1 / 2 as half, n from (values (1), (null)) t(n) order by n desc limit 1",
        }
    )
    command(project, "init")
    assert "is not translated for duckdb" in project.cli("build").stderr
    assert project.sql("warehouse", "FROM main.m") == [{"half": 0, "n": None}]


def test_nothing_is_overwritten(project):
    with pytest.raises(UsageError, match="No dbt or Dataform project"):
        command(project, "init")
    project.write({"dbt_project/dbt_project.yml": "name: mine", "workspace.yaml": "mine"})
    with pytest.raises(UsageError, match="already has dbt_project"):
        command(project, "init", "--example")
    assert not (project.root / "pipelines.toml").exists()
    assert "Kept your workspace.yaml" in command(project, "init").stdout
    with pytest.raises(UsageError, match=r"already has pipelines\.toml"):
        command(project, "init")
    assert (project.root / "workspace.yaml").read_text() == "mine"


def test_a_broken_profile_is_named_but_not_quoted(project):
    project.write({"dbt_project.yml": "profile: shop", "profiles.yml": "shop:\n  password: hunter2: x"})
    with pytest.raises(UsageError, match=r"profiles\.yml:2: not valid YAML") as error:
        command(project, "init")
    assert "hunter2" not in str(error.value)


def test_files_saved_on_windows_under_an_awkward_path_work_the_same(example, tmp_path):
    windows = Project(tmp_path / "Données de l'équipe (2) & co")
    for name, content in example_files(windows.root).items():
        (windows.root / name).parent.mkdir(parents=True, exist_ok=True)
        (windows.root / name).write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"))

    def outcome(project):
        report = project.build()
        assert report.ok, report.failed
        scorecard = project.sql("warehouse", "FROM reporting.carrier_scorecard ORDER BY carrier")
        return sorted(report.built), sorted(report.checks), scorecard

    assert outcome(windows) == outcome(example)
