"""Takes a project through a series of changes with dbt's own `build`, and prints its tables after each."""

import json
import os
import sys
from pathlib import Path

import duckdb

PROFILE = "shop: {target: dev, outputs: {dev: {type: duckdb, path: db.duckdb, threads: 1}}}"
TABLES = """
    SELECT schema_name, table_name, comment FROM duckdb_tables() WHERE schema_name = 'main' UNION ALL
    SELECT schema_name, view_name, comment FROM duckdb_views() WHERE schema_name = 'main' AND NOT internal
"""


def contents(query):
    """Each table's comment, columns and rows. `query` gives tuples."""
    return {
        name: [
            comment,
            [list(column[:2]) for column in query(f"DESCRIBE {schema}.{name}")],
            sorted(map(repr, query(f"FROM {schema}.{name}"))),
        ]
        for schema, name, comment in query(TABLES)
    }


def main(changes):
    from dbt.adapters.duckdb.connections import DuckDBConnectionManager
    from dbt.cli.main import dbtRunner

    Path("profiles.yml").write_text(PROFILE)
    for files, sql in changes:
        for name, text in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)
        with duckdb.connect("db.duckdb") as database:
            database.execute(sql)
        result = dbtRunner().invoke(["build", "--log-level=none", "--log-level-file=none", "--no-write-json"])
        assert result.success, result.exception or [each.message for each in result.result]
        DuckDBConnectionManager.close_all_connections()
        with duckdb.connect("db.duckdb") as database:
            print(json.dumps(contents(lambda query: database.execute(query).fetchall())))


if __name__ == "__main__":
    os.environ["DBT_SEND_ANONYMOUS_USAGE_STATS"] = "false"
    main(json.load(sys.stdin))
