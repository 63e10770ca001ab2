"""Opens the tables and state that release 0.1.0 stored. See README.md."""

import json
import time
from dataclasses import dataclass

import pytest

from pipelines.workspace import Workspace
from tests.upgrade.installation import BRANCH, ENGINES, empty_installation

pytestmark = pytest.mark.xdist_group("upgrade")
on_each_engine = pytest.mark.parametrize("engine", ENGINES)

STATE = "pipelines_state"
TABLES = """
    SELECT table_schema || '.' || table_name AS name FROM information_schema.tables
    WHERE table_schema NOT IN ('pg_catalog', 'information_schema')
"""
NEW_ROWS = [
    "UPDATE raw.events SET amount = 21 WHERE id = 2",
    "INSERT INTO raw.events VALUES (6, 60, CAST(now() AS TIMESTAMP) - INTERVAL '1 day')",
    "UPDATE raw.batch SET id = 3",
]
NEW_AMOUNTS = [(1, 11), (2, 21), (3, 30), (4, 40), (5, 50), (6, 60)]


def contents(project):
    """The rows of every table and view, by engine and name."""
    return {
        (engine, table["name"]): sorted(project.sql(engine, f"SELECT * FROM {table['name']}"), key=repr)
        for engine in ENGINES
        for table in project.sql(engine, TABLES)
    }


@dataclass
class Sync:
    """One `sync`, with what the engines held on either side of it."""

    before: dict
    report: object
    after: dict

    @classmethod
    def of(cls, project):
        return cls(contents(project), project.sync(), contents(project))

    def values(self, engine, table, *columns):
        return sorted(tuple(row[column] for column in columns) for row in self.after[engine, table])


def records(tables, engine):
    return {row["name"]: json.loads(row["body"]) for row in tables[engine, f"{STATE}.records"]}


# These fixtures are one story. Each takes the one before it, so a test may run alone or in any order.


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    with empty_installation(tmp_path_factory.mktemp("upgrade")) as made:
        made.restore()
        yield made


@pytest.fixture(scope="module")
def upgrade(installation):
    return Sync.of(installation)


@pytest.fixture(scope="module")
def change(installation, upgrade):
    for engine in ENGINES:
        for statement in NEW_ROWS:
            installation.sql(engine, statement)
    return Sync.of(installation)


@pytest.fixture(scope="module")
def rest(installation, change):
    return Sync.of(installation)


def test_the_first_sync_builds_nothing_and_runs_no_check(upgrade):
    report = upgrade.report
    assert (list(report.built), list(report.checks), report.failed, report.held) == ([], [], {}, {})
    assert len(report.unchanged) == 2 * (8 + 4) + 5  # dbt's and SQLX's on each engine, and the transfers


def test_the_first_sync_loses_no_table_row_or_record(upgrade):
    # A release may rewrite its state in a new format. The tests below show that it still means the same.
    tables = {place: rows for place, rows in upgrade.before.items() if STATE not in place[1]}
    assert {place: upgrade.after.get(place) for place in tables} == tables
    for engine in ENGINES:
        assert records(upgrade.after, engine).keys() >= records(upgrade.before, engine).keys()


@on_each_engine
@pytest.mark.parametrize("table", ["main.journal", "reports.log"], ids=["dbt", "sqlx"])
def test_an_append_runs_once_for_a_change_and_never_for_the_upgrade(upgrade, change, rest, engine, table):
    assert upgrade.values(engine, table, "id") == [(1,), (2,)]
    assert change.values(engine, table, "id") == [(1,), (2,), (3,)]
    assert rest.values(engine, table, "id") == [(1,), (2,), (3,)]


@on_each_engine
def test_new_rows_reach_every_model(change, engine):
    assert change.report.ok
    for table in ("main.latest", "reports.amounts", "reports.merged"):
        assert change.values(engine, table, "id", "amount") == NEW_AMOUNTS
    assert change.values(engine, "main.all_orders", "amount") == [(42,), (60,), (80,), (100,), (120,)]
    assert change.values(engine, "reports.total", "total") == [(212,)]


@on_each_engine
def test_a_snapshot_keeps_its_history(change, engine):
    assert change.values(engine, "main.history", "id", "amount") == sorted([*NEW_AMOUNTS, (1, 10), (2, 20)])


@on_each_engine
def test_a_microbatch_model_is_adopted_and_then_follows_changes_to_old_rows(upgrade, change, engine):
    assert upgrade.values(engine, "main.yearly", "id", "amount") == [(1, 10), (2, 20), (3, 30), (4, 40)]
    assert change.values(engine, "main.yearly", "id", "amount") == NEW_AMOUNTS
    assert change.report.built[f"{engine}/main/yearly"].metadata["windows"] <= 3  # of 2024, and of yesterday


@pytest.mark.parametrize("key", ["lake/landing/latest", "shop/landing/events"])
def test_a_keyed_transfer_moves_only_the_changed_rows(change, key):
    engine, schema, table = key.split("/")
    assert change.report.built[key].metadata["rows_moved"] == 2
    assert change.values(engine, f"{schema}.{table}", "id", "amount") == NEW_AMOUNTS


def test_an_unkeyed_transfer_follows_its_source(change):
    assert change.values("lake", "landing.total", "total") == [(212,)]


def test_only_what_reads_the_new_rows_is_built(change, rest):
    unchanged = {key.rpartition("/")[2] for key in change.report.unchanged}
    assert unchanged >= {"rates", "labels", "typed", "amounts"}
    assert not [key for key in change.report.built if key.endswith(("/rates", "/labels", "/typed"))]
    assert (list(rest.report.built), list(rest.report.checks), rest.report.ok) == ([], [], True)


def test_a_failed_model_goes_on_with_its_backoff_until_it_is_mended(installation, rest):
    keys = {engine: f"{engine}/reports/fragile" for engine in ENGINES}
    with installation.with_fragile_model():
        started, third_try = time.time(), Sync.of(installation)
        assert set(third_try.report.failed) == set(keys.values())
        for engine, key in keys.items():
            record = records(third_try.after, engine)[f"asset:{key}"]
            assert record["failures"] == 3
            assert record["retry_at"] >= started + 8
            installation.sql(engine, "UPDATE raw.typed SET note = '7' WHERE id = 1")
        mended = Sync.of(installation)
    assert mended.report.ok
    assert [mended.values(engine, "reports.fragile", "n") for engine in ENGINES] == [[(7,)], [(7,)]]
    assert mended.report.built["lake/landing/typed"].metadata["rows_moved"] == 1


def test_a_branch_goes_on_in_its_schemas(installation, rest, monkeypatch):
    monkeypatch.setenv("PIPELINES_BRANCH", BRANCH)
    monkeypatch.setenv("LOGNAME", "developer")
    workspace = Workspace.load(installation.root)
    names = workspace.names(create=False)
    workspace.close()
    assert {names.relation(f"{engine}/reports/log").schema for engine in ENGINES} == {"feat_x_reports"}


def test_clean_finds_and_drops_a_branchs_schemas(installation, rest):
    before = contents(installation)
    assert installation.json("clean", "--yes", PIPELINES_BRANCH=BRANCH, LOGNAME="colleague") == []
    dropped = installation.json("clean", "--yes", PIPELINES_BRANCH=BRANCH, LOGNAME="developer")
    schemas = ("feat_x_main", "feat_x_reports", "feat_x_landing", f"feat_x_{STATE}")
    assert {(row["engine"], row["schema"]) for row in dropped} == {(e, s) for e in ENGINES for s in schemas}
    assert {(engine, "feat_x_reports.log") for engine in ENGINES} <= before.keys()
    production = {place: rows for place, rows in before.items() if not place[1].startswith("feat_x_")}
    assert contents(installation) == production
