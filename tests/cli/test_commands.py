import re
import shutil
from pathlib import Path

import pytest

from pipelines.assets.selection import resolve_selection
from pipelines.cli._options import resolve_key
from pipelines.core.errors import UsageError
from tests.support.samples import DUCKDB, ORDERS, TABLE, column_tests, names, shop

MODELS = {
    "stg": "{{ print('noise') }} select * from " + ORDERS,
    "mart": "{{ config(materialized='table', tags=['daily']) }} select * from {{ ref('stg') }}",
    "last": TABLE + "select * from {{ ref('mart') }}",
    "schema.yml": column_tests(mart=("id", ["unique"])),
}
UNIQUE = {"asset": "db/main/mart", "name": "unique_mart_id"}


def test_help_lists_the_commands_of_the_manual(project):
    project.cold = True
    shown = project.cli("--help").stdout.partition("Commands:")[2]
    assert "..." not in shown
    listed = re.findall(r"^  (\w+) ", shown, re.MULTILINE)
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    table = manual.partition("| Command |")[2].partition("\n\n")[0]
    first_cells = "".join(row.split("|")[1] for row in table.splitlines()[2:])
    assert listed == sorted(re.findall(r"`(\w+)", first_cells))


def test_plan_sync_build_and_check_as_a_user_runs_them(project):
    project.cold = True
    shop(project, MODELS)
    assert [entry["key"] for entry in project.json("plan")["build"]] == [
        "db/main/stg",
        "db/main/mart",
        "db/main/last",
    ]
    assert "pipelines_state" not in project.workspace.engine("db").schemas()
    assert project.json("build", "--select", "+db/main/mart") == {
        "built": ["db/main/stg", "db/main/mart"],
        "skipped": [],
        "failed": [],
        "checks": [{**UNIQUE, "passed": True}],
    }
    assert project.json("sync")["built"] == ["db/main/last"]

    shutil.rmtree(project.root / ".pipelines/dagster")
    shutil.rmtree(project.root / ".pipelines/cache")
    assert project.cli("sync").stdout == "Everything is up to date.\n"
    assert not (project.root / ".pipelines/dagster").exists()  # there was no run

    project.cli("sql", "db", "insert into raw.orders values (1, 1)")
    assert "db/raw/orders changed" in project.cli("plan").stdout.replace("db/main/stg", "db/raw/orders")
    failed = project.json("sync", status=1)
    assert (failed["failed"], failed["checks"]) == (["db/main/mart"], [{**UNIQUE, "passed": False}])
    assert (failed["built"], "db/main/last" in failed["skipped"]) == ([], True)
    rejected = project.cli("sync", status=1).stderr
    assert "n_records" in rejected and "Readers still have the earlier version" in rejected
    project.cli("sql", "db", "insert into mart from mart")
    done = project.cli("check", status=1)
    assert "n_records" in done.stderr  # the sample
    assert "1 failed" in done.stdout


def test_ls_contacts_no_engine(project):
    unreachable = (
        '[env.prod.engines.db]\ntype = "postgres"\nhost = "127.0.0.1"\nport = 1\nuser = "u"\ndbname = "d"\n'
    )
    shop(project, MODELS, unreachable + 'password = "pass-word-1"\nretries = 0')
    listed = project.json("--env", "prod", "ls")
    assert {
        "key": "db/main/mart",
        "kind": "table",
        "deps": ["db/main/stg"],
        "checks": [UNIQUE["name"]],
    } in listed
    assert "FAILED" in project.cli("debug", "--env", "prod", status=1).stdout
    written = [path for path in project.root.glob(".pipelines/**/*") if path.is_file()]
    assert not [path for path in written if b"pass-word-1" in path.read_bytes()]


def test_sql_gives_valid_json_with_every_digit(project):
    project.write({"pipelines.toml": DUCKDB})
    query = (
        "select 12345678901234567890.123456789 as d, 'nan'::double as f, date '2024-01-02' as day, [1] as l"
    )
    expected = '[{"d": 12345678901234567890.123456789, "f": "NaN", "day": "2024-01-02", "l": [1]}]\n'
    assert project.cli("sql", "db", query, "--json").stdout == expected
    assert project.sql("db", "select 1 as a, 2 as a, 3 as a_1") == [{"a": 1, "a_2": 2, "a_1": 3}]
    assert "nope" in project.cli("sql", "db", "select nope", status=1).stderr
    assert "Did you mean 'db'?" in project.cli("sql", "dbb", "select 1", status=2).stderr


def test_a_missing_folder_or_config_is_bad_usage(project):
    assert "pipelines init" in project.cli("ls", status=2).stderr
    project.write({"pipelines.toml": DUCKDB + '[projects.a]\npath = "gone"'})
    assert "projects.a.path" in project.cli("build", status=2).stderr


def test_selections(project):
    workspace = shop(project, MODELS).workspace
    for text, expected in {
        "db/main/mart": ["mart"],
        "db/main/mart+": ["last", "mart"],
        "+db/main/mart": ["mart", "orders", "stg"],
        "+db/main/mart+": ["last", "mart", "orders", "stg"],
        "tag:daily": ["mart"],
        "tag:daily+": ["last", "mart"],
        "1+db/main/last": ["last", "mart"],
        "db/main/stg or db/main/last": ["last", "stg"],
        'key:"db/main/*" and not tag:daily': ["last", "stg"],
        "group:shop and kind:dbt": ["last", "mart", "stg"],
    }.items():
        assert names(resolve_selection(workspace, [text]).keys) == expected, text
    for text, says in {
        "mrat": "Did you mean 'mart'",
        "tag:dayly": "tag:daily",
        "a and (": "not a sel",
    }.items():
        with pytest.raises(UsageError, match=says):
            resolve_selection(workspace, [text])


def test_diff_and_lineage_take_a_name_or_either_key(project):
    config = "{{ config(materialized='incremental', meta={'dagster': {'asset_key': ['sales', 'all']}}) }}"
    shop(project, {"mart": f"{config} select * from {ORDERS}", "orders": "select 1 as id"})
    assert project.sync().ok
    graph = project.workspace.graph
    assert {resolve_key(graph, given) for given in ("db/main/mart", "sales/all", "mart")} == {"db/main/mart"}
    with pytest.raises(UsageError, match="any of db/main/orders, db/raw/orders"):
        resolve_key(graph, "orders")
    with pytest.raises(UsageError, match="Did you mean 'db/main/mart'"):
        resolve_key(graph, "db/main/martt")
    assert project.json("diff", "sales/all", "--rebuild")["key"] == "db/main/mart"
    assert project.json("lineage", "mart", "id") == [{"key": "db/raw/orders", "column": "id"}]


def test_one_thing_is_counted_in_the_singular(project):
    shop(project, {"mart": MODELS["stg"], "schema.yml": MODELS["schema.yml"]})
    assert "would build 1 asset and run 1 check." in project.cli("plan").stdout
    assert "3 assets, 1 check." in project.cli("prepare").stdout
