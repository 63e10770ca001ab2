"""What the server in forked.py does before it forks. Nothing here may open an engine."""

import gc
import tempfile
from importlib import import_module
from pathlib import Path

from tests.support.project import Project

# Parsing this has dbt compile its serializers and schemas, and parse its own macros.
WARM_UP = {
    "pipelines.toml": '[engines.warm_up]\ntype = "duckdb"\n[projects.warm_up]\npath = "dbt"\n',
    # The static parser would start a pool of threads, which a forked child then waits on for ever.
    "dbt/dbt_project.yml": "name: warm_up\nprofile: unused\nflags: {static_parser: false}\n",
    "dbt/models/one.sql": "{{ config(materialized='table') }} select * from {{ source('raw', 'zero') }}",
    "dbt/models/schema.yml": """
        sources: [{name: raw, tables: [{name: zero}]}]
        models: [{name: one, columns: [{name: id, data_tests: [not_null]}]}]
    """,
}

gc.disable()
for name in (
    "alembic.config",
    "dagster",
    "dagster_dbt",
    "dbt.adapters.duckdb",
    "dbt.adapters.postgres",
    "dbt.cli.main",
    "dbt.task.build",
    "sqlglot",
    "pipelines.assets.launch",
    "pipelines.dagster_internals.storage",
    "pipelines.engines.duckdb.bulk",
    "pipelines.engines.postgres.bulk",
    "pipelines.tools.dataform.builder",
    "pipelines.tools.dbt.builder",
    "pipelines.tools.transfer.builder",
):
    import_module(name)
with tempfile.TemporaryDirectory() as folder:
    project = Project(Path(folder)).write(WARM_UP)
    project.workspace.project("warm_up").manifest()
    project.close()
gc.freeze()  # or a child's first collection would copy every page
gc.enable()
