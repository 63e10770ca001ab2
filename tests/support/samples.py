"""Small projects for tests to start from."""

import yaml

from pipelines.core.config import ProjectConfig
from pipelines.tools.dataform.packages import provide_packages

DUCKDB = """
[engines.db]
type = "duckdb"
"""
DBT = """
[projects.shop]
path = "shop"
engine = "db"
"""
STREAM = """
[streams."db/raw/orders"]
min_interval = "0s"
"""
SOURCES = """
sources:
  - name: raw
    tables: [{name: orders}, {name: refunds}]
"""
ORDERS = "{{ source('raw', 'orders') }}"
TABLE = "{{ config(materialized='table') }}\n"
SQLX_SETTINGS = """
defaultProject: acme
defaultDataset: reports
defaultLocation: US
defaultAssertionDataset: checks
dataformCoreVersion: 3.0.62
"""


def shop(project, models, config="", **files):
    """A dbt project on DuckDB, over raw.orders with two rows and an empty raw.refunds."""
    project.write(
        {
            "pipelines.toml": DUCKDB + DBT + config,
            "shop/dbt_project.yml": "name: shop\nprofile: unused\n",
            "shop/models/sources.yml": SOURCES,
            **{f"shop/models/{name}{'' if '.' in name else '.sql'}": text for name, text in models.items()},
            **files,
        }
    )
    project.sql(
        "db",
        "create schema raw; create table raw.refunds (id int);"
        "create table raw.orders as select * from (values (1, 10), (2, 20)) t(id, amount)",
    )
    return project


def column_tests(**columns):
    """A schema.yml, from model=("column", [tests])."""
    models = [{"name": m, "columns": [{"name": c, "data_tests": t}]} for m, (c, t) in columns.items()]
    return yaml.safe_dump({"models": models})


def names(keys):
    return sorted(key.rsplit("/", 1)[1] for key in keys)


def install_dataform_core(empty_folder):
    """Puts the compiler that SQLX_SETTINGS names in the cache, if no earlier test has."""
    version = yaml.safe_load(SQLX_SETTINGS)["dataformCoreVersion"]
    provide_packages("any", ProjectConfig(path=empty_folder, engine="db", core_version=version))


def place(project, engine):
    """TOML for a project in the folder of its name, on a DuckDB engine of its own."""
    own_engine = f'[engines.{engine}]\ntype = "duckdb"\n'
    return own_engine + f'[projects.{project}]\npath = "{project}"\nengine = "{engine}"\n'
