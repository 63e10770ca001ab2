"""The keys of a dbt-duckdb profile, from `init` to the tables."""

import subprocess
import sys

import duckdb
import pytest

from pipelines.core.errors import EngineError, UsageError
from tests.support.samples import TABLE, names
from tests.support.shop import command

PROFILE = """
    shop:
      outputs:
        dev:
          type: duckdb
          path: dev.duckdb
          threads: 2
          extensions: [json]
          external_root: out
          attach: [{path: crm.duckdb, read_only: true}, {path: data/old.duckdb, alias: archive}]
          module_paths: [lib]
          plugins: [{module: shop_plugin, alias: lines, config: {suffix: "!"}}]
"""
PLUGIN = """
    import pyarrow
    from dbt.adapters.duckdb.plugins import BasePlugin

    class Plugin(BasePlugin):
        def initialize(self, config):
            self.suffix = config["suffix"]

        def configure_connection(self, connection):
            connection.create_function("shout", lambda text: text + self.suffix, ["VARCHAR"], "VARCHAR")

        def load(self, source):
            with open(source["external_location"]) as file:
                return pyarrow.table({"word": file.read().split()})
"""
SOURCES = """
    sources:
      - {name: crm, database: crm, schema: main, tables: [{name: people}]}
      - name: text
        meta: {plugin: lines}
        tables:
          - {name: words, meta: {external_location: words.txt}, columns: [{name: word, data_tests: [unique]}]}
"""
PEOPLE = "select shout(name) as name from {{ source('crm', 'people') }}"
ARCHIVED = "{{ config(materialized='incremental', database='archive') }}"
WORDS = TABLE + "from {{ source('text', 'words') }}"


def write_to(file, sql):
    with duckdb.connect(str(file)) as connection:
        connection.execute(sql)


@pytest.fixture
def adopted(project, monkeypatch):
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(sys, "path", [*sys.path])
    files = {
        "dbt_project.yml": "name: shop\nprofile: shop",
        "profiles.yml": PROFILE,
        "lib/shop_plugin.py": PLUGIN,
        "models/sources.yml": SOURCES,
        "models/customers.sql": TABLE + PEOPLE,
        "models/kept.sql": ARCHIVED + "from {{ ref('customers') }}",
        "models/exported.sql": "{{ config(materialized='external') }} from {{ ref('customers') }}",
        "models/words.sql": WORDS,
        "models/words_too.sql": WORDS,
        "words.txt": "a b",
        "out/.keep": "",
        "data/.keep": "",
    }
    project.write({f"dbt/{name}": text for name, text in files.items()})
    write_to(project.root / "dbt/crm.duckdb", "create table people as select 'al' as name")
    command(project, "init")
    return project


def test_attached_files_plugins_and_external_models_build_and_are_watched(adopted):
    def column(table):
        return sorted(value for row in adopted.sql("warehouse", f"from {table}") for value in row.values())

    report = adopted.sync()
    assert report.ok, report.failed
    assert (column("exported"), column("archive.kept"), column("words")) == (["al!"], ["al!"], ["a", "b"])
    assert (adopted.root / "dbt/out/exported.parquet").is_file()
    assert not adopted.sync().built

    signals = adopted.workspace.engine("warehouse").signals
    stamp = next(filter(None, (signals.stamp() for _ in iter(int, 1))))
    assert column("crm.people") == ["al"]
    assert signals.stamp() == stamp  # reading alone is no change
    write_to(adopted.root / "dbt/crm.duckdb", "update people set name = 'bo'")
    assert signals.stamp() != stamp
    assert names(adopted.sync().built) == ["customers", "exported", "kept"]
    assert (column("exported"), column("archive.kept")) == (["bo!"], ["al!", "bo!"])
    assert not (adopted.root / "dbt/data/old.duckdb.wal").exists()

    adopted.write({"dbt/words.txt": "a b c"})
    assert names(adopted.sync().built) == ["words", "words_too"]
    assert column("words_too") == ["a", "b", "c"]
    adopted.write({"dbt/words.txt": "a a"})
    (tested,) = adopted.check().checks.values()
    assert tested.verdict.failing_rows == 1


def test_a_test_that_has_passed_loads_its_plugins_source_again(adopted):
    for words, failing in (("a b", 0), ("a a", 1)):
        adopted.write({"dbt/words.txt": words})
        (tested,) = adopted.check().checks.values()
        assert tested.verdict.failing_rows == failing


def test_a_busy_attached_file_is_waited_for(adopted):
    holds = "import duckdb, time; c = duckdb.connect('dbt/crm.duckdb'); "
    holds += "print(flush=True); input(); time.sleep(0.5)"
    assert adopted.sql("warehouse", "from crm.people")
    with subprocess.Popen(
        [sys.executable, "-c", holds], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        other.stdin.write(b"\n")
        other.stdin.flush()
        assert adopted.sql("warehouse", "from crm.people") == [{"name": "al"}]


@pytest.mark.parametrize(
    ("keys", "error", "says"),
    [
        ('attach = [{ path = "gone.duckdb", read_only = true }]', EngineError, "cannot attach .*gone.duckdb"),
        ('attach = [{ file = "a.duckdb" }]', UsageError, "engines.db.attach: unknown key 'file'"),
        ('plugins = [{ module = "no_such_plugin" }]', EngineError, "cannot load its plugins.*no_such_plugin"),
        ('path = "md:shop"', UsageError, "must be a local file"),
        (
            'attach = [{ path = "a.duckdb" }]\n[transfers."db/a/main/copy"]\nfrom = "db/main/t"',
            UsageError,
            "only dbt models",
        ),
    ],
)
def test_what_cannot_work_is_named(project, keys, error, says):
    project.write({"pipelines.toml": f'[engines.db]\ntype = "duckdb"\n{keys}'})
    with pytest.raises(error, match=says):
        assert not project.workspace.graph.nodes
        project.sql("db", "select 1")
