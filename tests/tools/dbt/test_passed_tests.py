"""A test runs from its last SQL only where dbt would render the same, and its verdicts are dbt's."""

import pytest

from tests.support.servers import database, engines_toml

TESTS = """
sources:
  - name: raw
    tables:
      - name: orders
        columns:
          - name: id
            data_tests:
              - not_null
              - relationships: {arguments: {to: "source('raw', 'orders')", field: id}}
              - unique
              - accepted_values: {name: rendered, arguments: {values: ["1", "{{ range(2, 9) | random }}"]}}
              - not_null: {name: stored, config: {store_failures: true}}
"""
OWN_UNIQUE = "{% macro default__test_unique(model, column_name) %}select 1 where false{% endmacro %}"


@pytest.mark.parametrize("engine_type", ["duckdb", "postgres"])
def test_only_dbts_own_tests_are_repeated_and_they_see_new_rows(project, engine_type, tmp_path):
    with database(engine_type, tmp_path) as engine:
        project.env = "prod"
        project.write(
            {
                "pipelines.toml": engines_toml(db=engine) + '[projects.p]\npath = "p"\nengine = "db"\n',
                "p/dbt_project.yml": "name: p\nprofile: p\n",
                "p/models/sources.yml": TESTS,
                "p/models/reader.sql": "select 1 as one from {{ source('raw', 'orders') }}",
                "p/macros/own.sql": OWN_UNIQUE,
            }
        )
        project.sql("db", "create schema raw; create table raw.orders as select 1 as id")

        def verdicts(statement):
            project.sql("db", statement)
            return {ran.check.name.split("_raw_")[0]: ran.verdict for ran in project.sync().checks.values()}

        first = verdicts("insert into raw.orders values (1)")
        runner = project.workspace.project("p").last_runner[1]
        kept = {runner.nodes[id_].name.split("_raw_")[0] for id_ in runner.passed_tests}
        assert len(first) == 5 and kept == {"source_not_null", "source_relationships"}
        assert verdicts("insert into raw.orders values (1)")["source_not_null"] is first["source_not_null"]

        failed = verdicts("insert into raw.orders values (null)")["source_not_null"]
        assert (failed.passed, failed.failing_rows, failed.sample) == (False, 1, [{"id": None}])
        broken = verdicts("alter table raw.orders rename column id to other")["source_relationships"]
        assert broken.errored and "Error in test source_relationships" in broken.message
