"""Runs every command with marked secrets, through failures too, and searches all that it prints or writes.

The projects are careless on purpose: they put the secrets into SQL, descriptions, logs and failing rows.
"""

import base64
import sqlite3
import zlib
from contextlib import closing, suppress
from uuid import uuid4

import pytest

from pipelines.cli import cli
from tests.support import servers
from tests.support.dev_server import DevServer, eventually
from tests.support.forked import run_forked
from tests.support.project import Project

pytestmark = pytest.mark.xdist_group("secret-sweep")

MARK = "Kq7Zx9Marked"  # every secret has it, and no escaping changes it
PASSWORD = f"pw/{MARK}@o'clock%é"
SECRETS = {"SHOP_LOGIN": PASSWORD, "SERVICE_TOKEN": f"tok-{MARK}-{'0123456789' * 6}"}
LOGIN = """'{{ env_var("SHOP_LOGIN") | replace("'", "''") }}'"""
TOKEN = "{{ env_var('SERVICE_TOKEN') }}"
SQLX_TOKEN = "${dataform.projectConfig.vars.service}"
TABLE = "{{ config(materialized='table') }} "
SETTINGS = """
[engines.lake]
type = "duckdb"

[projects.models]
path = "dbt"
engine = "db"
schema = "sales"

[projects.reports]
path = "sqlx"
engine = "db"
vars = { service = { env = "SERVICE_TOKEN" } }

[streams."db/raw/orders"]

[transfers."lake/landing/orders"]
from = "db/sales/orders"
"""
WORKING = {
    "dbt/dbt_project.yml": "name: shop\nprofile: shop\n",
    "dbt/macros/link.sql": "{% macro link() %}{{ log(env_var('SHOP_LOGIN'), true) }}"
    "{{ print(env_var('SHOP_LOGIN') | urlencode) }}select " + LOGIN + "{% endmacro %}",
    "dbt/models/schema.yml": f"""
        sources: [{{name: raw, tables: [{{name: orders}}]}}]
        models:
          - name: orders
            description: "Uses {TOKEN}"
            meta: {{token: "{TOKEN}"}}
            columns: [{{name: id, description: "From {TOKEN}", meta: {{token: "{TOKEN}"}}}}]
    """,
    "dbt/models/orders.sql": "{{ config(materialized='table', pre_hook=link()) }} select id from "
    "{{ source('raw', 'orders') }} where " + LOGIN + " <> '{{ var('api_key', '') }}'",
    "dbt/models/shown.sql": "select id, " + LOGIN + "::text as login from {{ ref('orders') }}",
    "dbt/tests/warns.sql": "{{ config(severity='warn') }} select array[login] as l from {{ ref('shown') }}",
    "sqlx/workflow_settings.yaml": "dataformCoreVersion: 3.0.62\ndefaultProject: p\ndefaultDataset: reports",
    "sqlx/definitions/report.sqlx": f"""
        config {{ type: "table", description: dataform.projectConfig.vars.service }}
        js {{ console.log(dataform.projectConfig.vars.service) }}
        SELECT LENGTH('{SQLX_TOKEN}') AS size
    """,
}
FAILING = {
    "dbt/models/bad_cast.sql": TABLE + f"select {LOGIN}::int as id from {{{{ ref('orders') }}}}",
    "dbt/models/bad_syntax.sql": TABLE + f"select '{TOKEN}' is not valid SQL",
    "dbt/models/bad_name.sql": TABLE + f'select "{TOKEN}"',
    "dbt/models/bad_quote.sql": TABLE + "select '{{ env_var('SHOP_LOGIN') }}'",
    "dbt/models/bad_jinja.sql": "select 1 {{ execute and exceptions.raise_compiler_error(var('api_key', '')"
    " ~ env_var('SHOP_LOGIN')) }}",
    "dbt/models/refused.sql": "{{ config(post_hook='delete from raw.orders where ' ~ link()[7:]) }} table t",
    "dbt/tests/fails.sql": "select login from {{ ref('shown') }}",
    "sqlx/definitions/bad.sqlx": f"config {{ type: 'table' }}\nSELECT CAST('{SQLX_TOKEN}' AS INT64) AS id",
    "sqlx/definitions/worse.sqlx": f"config {{ type: 'table' }}\nSELECT 1 '{SQLX_TOKEN}' FROM",
    "sqlx/definitions/fails.sqlx": f"config {{ type: 'assertion' }}\nSELECT '{SQLX_TOKEN}' AS token",
}
MESSAGES = """query($id: ID!) {
    logsForRun(runId: $id) { ... on EventConnection { events { ... on MessageEvent { message } } } } }"""
ASSETS = """{ assetNodes { description assetChecksOrError { ... on AssetChecks { checks { description } } }
    metadataEntries { ... on JsonMetadataEntry { jsonString } ... on MarkdownMetadataEntry { mdStr } } } }"""
ARTIFACTS = ("--artifacts", "artifacts")
VARS = ("--vars", f"{{api_key: key-{MARK}}}")


def forms_of_the_mark():
    for text in (MARK, MARK.lower(), MARK.upper()):
        yield from (text.encode(), text.encode("utf-16-le"))
    yield from (MARK.encode().hex().encode(), MARK.encode().hex().upper().encode())
    for offset in range(3):
        yield base64.b64encode(bytes(offset) + MARK.encode())[4:-4]


def is_marked(content):
    return any(form in content for form in forms_of_the_mark())


def contents(file):
    """Its bytes, and if it is a SQLite database, each value, as Dagster compresses some."""
    yield (raw := file.read_bytes())
    if raw.startswith(b"SQLite format 3"):
        with closing(sqlite3.connect(file)) as database:
            for (table,) in database.execute(
                "SELECT name FROM sqlite_master WHERE type = 'table'"
            ).fetchall():
                for value in (value for row in database.execute(f'SELECT * FROM "{table}"') for value in row):
                    yield str(value).encode()
                    with suppress(TypeError, zlib.error):
                        yield zlib.decompress(value)


class Site(Project):
    """Its temporary files are beside the project, so they are searched too."""

    def __init__(self, folder):
        super().__init__(folder / "team")
        self.folder, self.commands = folder, set()
        self.leaks = {}  # each marked line or file, with the command after which it was first found
        (folder / "tmp").mkdir()
        self.variables = {**SECRETS, "TMPDIR": str(folder / "tmp"), "PIPELINES_BRANCH": "feat"}
        self.variables["GITHUB_STEP_SUMMARY"] = str(folder / "job.md")

    def marked_files(self):
        files = (file for file in self.folder.rglob("*") if file.is_file())
        return [str(file.relative_to(self.folder)) for file in files if any(map(is_marked, contents(file)))]

    def run(self, *arguments, status=0, folder=None, **variables):
        done = run_forked(folder or self.root, *arguments, **self.variables | variables)
        found, output = done.returncode, done.stdout + done.stderr
        self.commands.add(arguments[0])
        printed = [line for line in output.splitlines() if is_marked(line.encode())]
        for leak in (*printed, *self.marked_files()):
            self.leaks.setdefault(leak, arguments)
        assert found == status, (self.leaks, output)
        return output


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    made = Site(tmp_path_factory.mktemp("sweep"))
    with servers.database("postgres", tmp_path_factory.mktemp("server")) as table:
        engine, role = servers.open_engine(table), f"owner_{uuid4().hex}"
        engine.execute(f"CREATE ROLE {role} LOGIN SUPERUSER PASSWORD {engine.literal(PASSWORD)}")
        engine.execute("CREATE SCHEMA raw; CREATE TABLE raw.orders AS SELECT 1 AS id")
        login = {**table, "user": role, "password": {"env": "SHOP_LOGIN"}}
        server = servers.engines_toml(db=login)
        yield made.write({**WORKING, "pipelines.toml": server + SETTINGS, "server_only.toml": server})
        for schema in (schema for schema in engine.schemas() if schema.endswith("pipelines_state")):
            assert not is_marked(str(engine.records.read(schema)).encode())
        engine.close()


def test_the_search_finds_each_encoding(tmp_path):
    site = Site(tmp_path).write({"hex": PASSWORD.encode().hex(), "clean": "***"})
    site.write({f"b{n}": base64.b64encode(bytes(n) + PASSWORD.encode()).decode() for n in range(3)})
    with closing(sqlite3.connect(site.root / "runs.db")) as database, database:
        database.execute("CREATE TABLE runs AS SELECT ? AS body", [zlib.compress(PASSWORD.encode() * 9)])
    assert sorted(site.marked_files()) == [f"team/{name}" for name in ("b0", "b1", "b2", "hex", "runs.db")]


def test_no_command_prints_or_writes_a_secret(site, monkeypatch):
    site.run("prepare")
    assert "***" in site.run("build", "--env", "prod", *VARS, *ARTIFACTS)
    assert "Uses ***" in site.run("compile", "models", "--json")
    assert "***" in site.run("compile", "reports", "--json")
    site.run("ls", "--json")
    site.run("dbt", "docs", "generate", "--static", "--env", "prod", *VARS)
    site.run("dbt", "show", "--select", "shown", "--env", "prod")
    site.run("containerize")
    assert "DuckDB" in site.run("pull", "--from", "prod", status=2)
    site.run("debug", "--deep", "--config", "server_only.toml")
    site.run("debug", status=1, SHOP_LOGIN=f"wrong-{MARK}")
    assert "***" in site.run("sql", "db", f"SELECT '{SECRETS['SERVICE_TOKEN']}'::int", status=1)

    site.write(FAILING)
    site.run("plan", "--defer")
    failures = site.run("sync", *VARS, *ARTIFACTS, status=1)
    assert all(name in failures for name in FAILING)
    assert "***" in site.run("dbt", "build", "--debug", "--log-format-file", "json", *VARS, status=1)
    site.run("check", status=1)
    site.run("ci", "--defer", *ARTIFACTS, status=1)
    assert "***" in (site.root / ".pipelines/ci/summary.md").read_text()
    site.run("lineage", "db/sales/shown", "login")
    site.write({"dbt/models/shown.sql": WORKING["dbt/models/shown.sql"].replace("id,", "id + 1 as id,")})
    site.run("build", "--select", "shown", status=1)
    assert "***" in site.run("diff", "db/sales/shown")

    with monkeypatch.context() as patch:  # a sensor's run, and one from the UI
        for name in (*SECRETS, "PIPELINES_BRANCH"):
            patch.setenv(name, site.variables[name])
        with DevServer(site.root, "--defer") as dev:
            eventually(lambda: "bad_cast failed" in dev.log.read_text())
            assert dev.outcome(dev.materialize("db/reports/bad")) == "FAILURE"
            assert dev.outcome(deferred := dev.materialize("db/reports/report")) == "SUCCESS"
            assert "are read there" in str(dev.graphql(MESSAGES, id=deferred))
            shown = dev.graphql(ASSETS)
            assert "Uses ***" in str(shown) and not is_marked(str(shown).encode())
    site.commands.add("dev")
    site.run("clean", "--yes")

    site.write({"sqlx/definitions/throws.js": "throw new Error(dataform.projectConfig.vars.service)"})
    assert "***" in site.run("compile", "reports", status=2)
    site.write({"dbt/models/throws.sql": "{{ exceptions.raise_compiler_error(env_var('SHOP_LOGIN')) }}"})
    assert "***" in site.run("worker", status=2, DAGSTER_HOME=str(site.folder))

    adopted = Project(site.folder / "adopted").write({"dbt_project.yml": "name: shop\nprofile: shop\n"})
    target = f'{{type: postgres, host: h, user: u, dbname: d, schema: s, password: "{PASSWORD}"}}'
    profiles = Project(site.folder.with_name("profiles"))
    profiles.write({"profiles.yml": f"shop: {{target: prod, outputs: {{prod: {target}}}}}"})
    site.run("init", folder=adopted.root, DBT_PROFILES_DIR=str(profiles.root))
    assert "password" in (adopted.root / "pipelines.toml").read_text()
    assert site.leaks == {}
    assert site.commands == set(cli.list_commands(None)), "Add each new command to this test."
