"""A small team project on one engine: raw.orders -> dbt's sales schema -> SQLX's reports schema."""

from click.testing import CliRunner

from pipelines.cli import cli
from tests.support.servers import engines_toml

FILES = {
    "dbt/dbt_project.yml": "name: shop\nprofile: shop\n",
    "dbt/models/schema.yml": """
        sources:
          - {name: raw, tables: [{name: orders}]}
        models:
          - name: orders
            columns: [{name: id, data_tests: [unique]}]
    """,
    "dbt/models/orders.sql": """
        {{ config(materialized='table') }}
        select id, amount from {{ source('raw', 'orders') }}
    """,
    "dbt/models/large_orders.sql": "select id, amount from {{ ref('orders') }} where amount > 15",
    "sqlx/workflow_settings.yaml": """
        dataformCoreVersion: 3.0.62
        defaultProject: shop
        defaultDataset: reports
    """,
    "sqlx/definitions/source.js": 'declare({schema: "sales", name: "large_orders"});',
    "sqlx/definitions/revenue.sqlx": """
        config { type: "table", assertions: { nonNull: ["total"] } }
        SELECT SUM(amount) AS total FROM ${ref("large_orders")}
    """,
}
PROJECTS = """
[projects.models]
path = "dbt"
schema = "sales"

[projects.reports]
path = "sqlx"
"""


def open_shop(project, engine=None):
    project.write({**FILES, "pipelines.toml": engines_toml(db=engine or {"type": "duckdb"}) + PROJECTS})
    project.sql("db", "CREATE SCHEMA raw")
    project.sql("db", "CREATE TABLE raw.orders (id BIGINT, amount BIGINT)")
    project.sql("db", "INSERT INTO raw.orders VALUES (1, 10), (2, 20), (3, 30)")
    return project


def schemas(project):
    """Without those that an empty database has."""
    found = project.workspace.engine("db").schemas() - {"main", "public", "information_schema"}
    return {name for name in found if not name.startswith("pg_")}


def total(project, schema="reports"):
    return project.sql("db", f'SELECT total FROM "{schema}".revenue')[0]["total"]


def command(project, *arguments):
    """Runs a command in this process, and lets its errors through."""
    variables = {"PIPELINES_CONFIG": str(project.root), "PIPELINES_ENV": project.env}
    return CliRunner().invoke(cli, arguments, env=variables, catch_exceptions=False)
