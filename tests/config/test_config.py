import pytest

from pipelines.core.errors import PipelinesError, UsageError
from pipelines.workspace import find_config, load_config
from tests.support.samples import DUCKDB

PROD = """
[env.prod.engines.db]
type = "postgres"
host = "127.0.0.1"
user = "me"
dbname = "shop"
password = { env = "SHOP_PASSWORD" }
port = { env = "SHOP_PORT", default = 5433 }
"""


def config(project, text, env=None, **environ):
    return load_config(project.write({"pipelines.toml": text}).root, env, environ)


def test_an_engine_is_enough_and_its_file_is_beside_the_config(project):
    assert config(project, DUCKDB).engines["db"].path == project.root / ".pipelines/db.duckdb"


def test_it_is_found_from_a_folder_below(project, monkeypatch):
    project.write({"pipelines.toml": DUCKDB, "a/b/x": ""})
    monkeypatch.chdir(project.root / "a/b")
    assert find_config() == project.root / "pipelines.toml"


def test_an_overlay_replaces_an_engine_and_reads_the_environment(project):
    assert config(project, DUCKDB + PROD).engines["db"].type == "duckdb"
    engine = config(project, DUCKDB + PROD, "prod", SHOP_PASSWORD="hunter2-x").engines["db"]
    assert (engine.type, engine.port, engine.password.get_secret_value()) == ("postgres", 5433, "hunter2-x")
    assert "hunter2-x" not in repr(engine) + str(PipelinesError("login hunter2-x refused"))


def test_an_overlay_changes_only_the_named_keys_of_a_stream(project):
    text = DUCKDB + '[streams."db/a/b"]\ncursor = "at"\n[env.qa.streams."db/a/b"]\nmin_interval = "1m30s"'
    stream = config(project, text, "qa").streams["db/a/b"]
    assert (stream.cursor, stream.min_interval) == ("at", 90)


def test_a_file_saved_on_windows_reads_the_same(project):
    text = DUCKDB + "path = 'data\\db.duckdb'\n"
    clean = config(project, text.replace("\\", "/"))
    (project.root / "pipelines.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config(project.root) == clean


@pytest.mark.parametrize(
    ("text", "env", "says"),
    [
        ('[engine.db]\ntype = "duckdb"', None, "unknown key 'engine'. Did you mean 'engines'?"),
        ('[engines.db]\ntyp = "duckdb"', None, "Did you mean 'type'?"),
        ('[engines.db]\ntype = "duckbd"', None, "Did you mean 'duckdb'?"),
        (DUCKDB + 'pth = "x"', None, "engines.db: unknown key 'pth'. Did you mean 'path'?"),
        (DUCKDB + 'path = ":memory:"', None, "share their tables through a file"),
        (DUCKDB + '[projects.a]\npath = "a"\nengine = "dbb"', None, "Did you mean 'db'?"),
        (DUCKDB + '[streams."raw.orders"]', None, "engine/schema/table"),
        (DUCKDB + '[streams."db/a/b"]\nstale_after = 10', None, "stale_after: 10 is not a duration"),
        (DUCKDB + '[transfers."db/a/b"]\nform = "db/a/c"', None, "Did you mean 'from'?"),
        (DUCKDB + "[schedules.x]", None, "the key 'cron' is required"),
        (DUCKDB + PROD, "prod", "env.prod.engines.db.password: the environment variable SHOP_PASSWORD"),
        (DUCKDB + PROD, "prd", "Did you mean 'prod'?"),
        ("[engines.db]\ntype = duckdb", None, "line 2"),
        ("", None, "no engine is defined"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(project, text, env, says):
    with pytest.raises(UsageError) as error:
        config(project, text, env)
    assert "pipelines.toml" in str(error.value)
    assert says in str(error.value)


@pytest.mark.parametrize("misspelt", ["postgress", "snowflak", "duckbd"])
def test_a_misspelt_type_gets_one_suggestion(project, misspelt):
    with pytest.raises(UsageError) as error:
        config(project, f'[engines.db]\ntype = "{misspelt}"')
    assert str(error.value).count("Did you mean") == 1
    assert f"dbt-{misspelt}" not in str(error.value)


def test_an_impossible_path_and_one_table_spelt_twice_are_refused(project):
    with pytest.raises(UsageError, match=r"engines\.db\.path: .* is not a path"):
        config(project, DUCKDB + 'path = "~no-such-user/db.duckdb"')
    twice = '[transfers."db/a/b"]\nfrom = "db/a/c"\n[transfers."db/db/a/b"]\nfrom = "db/a/d"'
    with pytest.raises(UsageError, match="names the same table"):
        config(project, DUCKDB + twice)
