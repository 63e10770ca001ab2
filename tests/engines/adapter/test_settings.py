"""What needs no server: the configuration, `init`, secrets, and how the guard reads other dialects."""

import pytest

from pipelines.cli.scaffold.containers import container_files
from pipelines.core.errors import UsageError
from pipelines.core.secrets import redact
from pipelines.engines.adapter.settings import AdapterSettings
from pipelines.resources import AdapterResource
from pipelines.sql.parser import parse
from pipelines.workspace import load_config
from tests.support.servers import require_adapter
from tests.support.shop import command

ENGINE = '[engines.db]\ntype = "dbt-postgres"\nhost = "127.0.0.1"\nuser = "u"\ndbname = "d"\npassword = "p"\n'
PROJECT = '[projects.shop]\npath = "shop"\n'
PROFILE = """
    shop:
      target: prod
      outputs:
        prod:
          type: acme
          host: lake.example.com
          port: "{{ env_var('LAKE_PORT', 443) | as_number }}"
          schema: sales
          threads: 8
          token_endpoint: https://lake.example.com/token
          private_key_path: keys/lake.p8
          private_key_passphrase: hush-one
          pat: hush-two
          http_headers: {X-Auth: Bearer hush-three}
          server_side_parameters: {fs.s3a.secret.key: hush-four, spark.sql.shuffle.partitions: 4}
          metastore: thrift://etl:hush-five@metastore.example.com
"""


def config_of(project, text):
    return load_config(project.write({"pipelines.toml": text}).root)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('[engines.db]\ntype = "teradata"', "engines.db: unknown type.* install the package dbt-teradata"),
        ('[engines.db]\ntype = "snowflak"', "Did you mean 'snowflake'"),
        ('[engines.db]\ntype = ""', r"unknown type ''\. Use the name"),
        ('[engines.db]\ntype = "my lake"', r"unknown type 'my lake'\. Use the name"),
        ('[engines.db]\ntype = "base"', "unknown type 'base'"),
        (f'{ENGINE}[transfers."db/a/b"]\nfrom = "db/c/d"', 'transfers."db/a/b": .* not its destination'),
    ],
)
def test_what_cannot_work_is_refused_as_the_configuration_loads(project, text, says):
    with pytest.raises(UsageError, match=says):
        config_of(project, text)


def test_the_adapter_judges_its_own_keys(project, monkeypatch):
    def profile(more):
        return config_of(project, ENGINE + more).engines["db"].dbt_profile("s")

    monkeypatch.setenv("PORT", "5433")
    assert profile('port = { env = "PORT" }\nleftover = 1\nthreads = 7').items() >= {
        ("type", "postgres"), ("port", 5433), ("password", "p"), ("schema", "s"), ("threads", 7)
    }  # fmt: skip
    for more, says in {
        "": "'port' is a required property",
        'port = "high"': "port: 'high' is not",
        'port = 1\nsslmod = "require"': "no key 'sslmod'. Did you mean 'sslmode'",
    }.items():
        with pytest.raises(UsageError, match=says):
            profile(more)


def test_a_project_takes_the_engines_schema_and_is_told_that_no_write_is_held_back(project):
    config = config_of(project, f'{ENGINE}schema = "sales"\n{PROJECT}publish = "checked"')
    assert config.projects["shop"].target_schema == "sales"
    assert "cannot hold back a write" in config.warnings[0]
    assert not config_of(project, ENGINE + PROJECT).warnings


def on_snowflake(project, stream, source_database):
    require_adapter("snowflake")
    engine = '[engines.db]\ntype = "snowflake"\naccount = "a"\nuser = "u"\ndatabase = "Analytics"\n'
    source = f"{{name: raw, database: {source_database}, tables: [{{name: orders}}]}}"
    return project.write(
        {
            "pipelines.toml": f'{engine}{PROJECT}[streams."{stream}"]',
            "shop/dbt_project.yml": "name: shop\nprofile: shop\n",
            "shop/models/sources.yml": f"sources: [{source}]",
            "shop/models/mart.sql": "select * from {{ source('raw', 'orders') }}",
        }
    )


def test_a_stream_feeds_its_readers_however_they_spell_the_default_database(project):
    graph = on_snowflake(project, "db/analytics/raw/orders", "ANALYTICS").workspace.graph
    assert graph.downstream(["db/raw/orders"]) == graph.nodes.keys() == {"db/raw/orders", "db/main/mart"}


def test_two_spellings_of_another_database_are_refused(project):
    with pytest.raises(UsageError, match="name one table in two ways"):
        assert on_snowflake(project, "db/lake/raw/orders", "LAKE").workspace.graph


def test_keys_are_told_apart_as_secrets_and_paths():
    assert all(AdapterSettings.is_secret(key, "x") for key in ("key", "fs.azure.sas.box.example.net"))
    assert not AdapterSettings.is_secret("sasl_mechanism", "x")
    assert [AdapterSettings.is_path("cert", each) for each in ("ca.pem", "true", True)] == [
        True,
        False,
        False,
    ]


def test_init_carries_any_profile_over_without_its_secrets(project, monkeypatch):
    project.write({"dbt_project.yml": "profile: shop", "profiles.yml": PROFILE})
    monkeypatch.chdir(project.root)
    said = command(project, "init").output
    written = (project.root / "pipelines.toml").read_text()
    assert "install the package dbt-acme" in said
    assert "hush" not in said + written

    secrets = {
        "SHOP_PRIVATE_KEY_PASSPHRASE": "Kq7-first",
        "SHOP_PAT": "Kq7-second",
        "SHOP_HTTP_HEADERS_X_AUTH": "Bearer Kq7-third",
        "SHOP_SERVER_SIDE_PARAMETERS_FS_S3A_SECRET_KEY": "Kq7-fourth",
        "SHOP_METASTORE": "thrift://etl:Kq7-fifth@metastore.example.com",
    }
    for name, value in secrets.items():
        assert name in said
        monkeypatch.setenv(name, value)
    project.write({"pipelines.toml": written.replace('"acme"', '"dbt-postgres"')})
    config = load_config(project.root, "prod")
    engine = config.engines["warehouse"]
    assert (engine.host, engine.port, engine.threads) == ("lake.example.com", "443", 8)
    assert engine.token_endpoint == "https://lake.example.com/token"
    assert engine.server_side_parameters["spark.sql.shuffle.partitions"] == 4
    assert engine.private_key_path == str(project.root / "keys/lake.p8")
    assert "Kq7" not in f"{engine!r} {engine.model_dump()}"
    assert "Kq7" not in redact("Kq7-first Kq7-second Kq7-third Kq7-fourth Kq7-fifth")

    files = container_files(config, "https://example.com/p.whl")
    assert b"p.whl' dbt-postgres\n" in files["Dockerfile"]
    assert any(b"keys/lake.p8" in text for name, text in files.items() if name.endswith("dockerignore"))


def test_the_resource_keeps_secrets_out_of_what_dagster_shows():
    with pytest.raises(UsageError, match="move 'password' from `profile` to `secrets`"):
        AdapterResource(type="postgres", profile={"password": "Kq7-sixth"})
    assert "Kq7" not in repr(AdapterResource(type="postgres", secrets={"password": "Kq7-sixth"}))
    assert AdapterResource.to_config_schema().as_field().config_type.fields["secrets"].is_secret


@pytest.mark.parametrize(
    ("dialect", "sql"),
    [
        ("snowflake", r"select 'it\'s'; drop table a.t; select 'x\''"),
        ("snowflake", "select 1 // it's\n; drop table a.t; // isn't"),
        ("snowflake", "create or replace transient table a.t clone b.s"),
        ("redshift", r"select 'it\'s'; truncate a.t; select 'x\''"),
        ("trino", "/* /* */ drop table a.t -- */"),
        ("spark", "select 'two\nlines', r'\\'; drop table `a`.`t`"),
        ("spark", "from b.s insert overwrite table a.t select *"),
    ],
)
def test_the_guard_sees_a_write_in_each_dialect(dialect, sql):
    statements = parse(sql, dialect)
    assert [(str(t), s.problem) for s in statements for t in s.targets] == [("a.t", "")]


@pytest.mark.parametrize(
    ("dialect", "clause"),
    [
        ("spark", "using parquet location '/lake/t'"),
        ("spark", "using parquet options (path '/lake/t')"),
        ("trino", "with (format = 'ORC', location = '/lake/t')"),
    ],
)
def test_the_guard_sees_the_folder_of_a_table(dialect, clause):
    [statement] = parse(f"create table a.t {clause} as select path = 'x' from b.s", dialect)
    assert [token.text for token in statement.exports] == ["'/lake/t'"]
