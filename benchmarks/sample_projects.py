"""The projects that the freshness benchmarks run: one graph in dbt and in SQLX, and a large dbt project."""

import json
import re
from pathlib import Path

import duckdb
import yaml

EVENTS = 100_000
CORE_VERSION = "3.0.62"

# By name: its materialization, and its query with {name} for each table that it reads.
MODELS = {
    "stg_events": ("view", "select id, user_id, lower(kind) as kind, amount, happened_at from {events}"),
    "fct_events": ("incremental", "select id, user_id, kind, amount, happened_at from {stg_events}"),
    "user_totals": (
        "table",
        "select user_id, count(*) as events, sum(amount) as amount, max(id) as last_id "
        "from {fct_events} group by user_id",
    ),
    "kind_totals": ("table", "select kind, count(*) as events from {fct_events} group by kind"),
    "daily_totals": (
        "table",
        "select cast(happened_at as date) as day, count(*) as events from {fct_events} group by 1",
    ),
    "mart": (
        "table",
        "select max(last_id) as last_id, sum(amount) as amount, "
        "(select count(*) from {kind_totals}) as kinds, (select count(*) from {daily_totals}) as days "
        "from {user_totals}",
    ),
}
TESTS = {
    "stg_events": ("id", ["not_null"]),
    "fct_events": ("id", ["unique", "not_null"]),
    "user_totals": ("user_id", ["unique", "not_null"]),
    "kind_totals": ("kind", ["unique", "not_null"]),
    "daily_totals": ("day", ["unique", "not_null"]),
    "mart": ("last_id", ["not_null"]),
}
NEW_ROWS = "where id > (select max(id) from {this})"

_CONFIG = """\
[engines.db]
type = "duckdb"
path = "db.duckdb"

[projects.bench]
path = "project"
engine = "db"

[streams."db/raw/events"]
min_interval = "0s"

[streams."db/raw/pings"]
min_interval = "0s"
"""


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _start(root: Path) -> None:
    _write(root / "pipelines.toml", _CONFIG)
    with duckdb.connect(root / "db.duckdb") as database:
        database.execute(f"""
            create schema raw;
            create table raw.events as
            select range as id, range % 1000 as user_id, ['View', 'Click', 'Buy'][1 + range % 3] as kind,
                   range % 97 as amount, timestamp '2024-01-01' + to_seconds(range * 20) as happened_at
            from range({EVENTS});
            create table raw.pings as from raw.events limit 1000;
        """)


def write_dbt(root: Path, *, leaf: bool = False, filler: int = 0) -> None:
    """`leaf` adds a model with two tests on a stream of its own. Each filler model has two tests too."""
    _start(root)
    write_dbt_project(root, leaf=leaf, filler=filler)


def write_dbt_project(root: Path, *, leaf: bool = False, filler: int = 0) -> None:
    models = root / "project" / "models"
    _write(root / "project" / "dbt_project.yml", "name: bench\nprofile: bench\n")
    tables = {name: f"{{{{ ref('{name}') }}}}" for name in MODELS}
    tables |= {"events": "{{ source('raw', 'events') }}", "this": "{{ this }}"}
    for name, (kind, sql) in MODELS.items():
        tail = f"\n{{% if is_incremental() %}}{NEW_ROWS.format(**tables)}{{% endif %}}" * (
            kind == "incremental"
        )
        _write(
            models / f"{name}.sql", f"{{{{ config(materialized='{kind}') }}}}\n{sql.format(**tables)}{tail}"
        )
    tests = dict(TESTS)
    table = "{{ config(materialized='table') }}\n"
    if leaf:
        _write(models / "leaf.sql", table + "select max(id) as last_id from {{ source('raw', 'pings') }}")
        tests["leaf"] = ("last_id", ["unique", "not_null"])
    for number in range(filler):  # chains of 20
        parent = f"{{{{ ref('filler_{number - 1}') }}}}" if number % 20 else "(select 1 as id)"
        _write(models / "filler" / f"filler_{number}.sql", f"{table}select id from {parent}")
        tests[f"filler_{number}"] = ("id", ["unique", "not_null"])
    described = [{"name": n, "columns": [{"name": c, "data_tests": list(t)}]} for n, (c, t) in tests.items()]
    sources = [{"name": "raw", "tables": [{"name": "events"}, {"name": "pings"}]}]
    _write(models / "schema.yml", yaml.safe_dump({"sources": sources, "models": described}))


def write_sqlx(root: Path) -> None:
    _start(root)
    definitions = root / "project" / "definitions"
    settings = {"defaultProject": "p", "defaultDataset": "main", "defaultLocation": "US"}
    settings |= {"defaultAssertionDataset": "checks", "dataformCoreVersion": CORE_VERSION}
    _write(root / "project" / "workflow_settings.yaml", yaml.safe_dump(settings))
    _write(definitions / "events.sqlx", 'config { type: "declaration", schema: "raw", name: "events" }')
    tables = {name: f'${{ref("{name}")}}' for name in (*MODELS, "events")} | {"this": "${self()}"}
    for name, (kind, sql) in MODELS.items():
        column, tests = TESTS[name]
        assertions = {"nonNull": [column], **({"uniqueKey": [column]} if "unique" in tests else {})}
        # As in dbt, a failed test stops what is downstream.
        config = {"type": kind, "assertions": assertions, "dependOnDependencyAssertions": True}
        tail = f"\n${{when(incremental(), `{NEW_ROWS.format(**tables)}`)}}" * (kind == "incremental")
        _write(definitions / f"{name}.sqlx", f"config {json.dumps(config)}\n{sql.format(**tables)}{tail}")


def bare_sql() -> list[str]:
    """What one rebuild needs of the engine, given that the view and the incremental table exist."""
    statements = []
    for name, (kind, sql) in MODELS.items():
        if kind == "incremental":
            statements.append(f"insert into {name} {sql} {NEW_ROWS.format(this=name)}")
        elif kind == "table":
            statements.append(f"create or replace table {name} as {sql}")
        column, tests = TESTS[name]
        statements.append(f"select count(*) from {name} where {column} is null")
        if "unique" in tests:
            statements.append(
                f"select count(*) from (select 1 from {name} group by {column} having count(*) > 1)"
            )
    return [re.sub(r"\{(\w+)\}", r"\1", statement) for statement in statements]
