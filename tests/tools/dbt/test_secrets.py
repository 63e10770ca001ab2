"""A project may read an engine's password from the environment, and must not leave it anywhere."""

from uuid import uuid4

import pytest

from tests.support.checked import Mart

PASSWORD = "marked-Secret-o'clock/42"
LITERAL = """'{{ env_var("SHOP_PASSWORD") | replace("'", "''") }}'"""


@pytest.mark.parametrize(("ending", "status"), [("", 0), (" is not valid SQL", 1)])
def test_a_password_that_a_project_reads_reaches_no_file_or_output(project, postgres, ending, status):
    mart = Mart(project, postgres).dbt(
        {
            "macros/link.sql": "{% macro link() %}select " + LITERAL + ending + "{% endmacro %}",
            "models/orders.sql": "{{ config(materialized='table', pre_hook=link()) }}"
            "select length('{{ env_var('SHOP_PASSWORD')[:14] | lower }}') as id",
        }
    )
    role, password = f"owner_{uuid4().hex}", PASSWORD.replace("'", "''")
    mart.sql(f"create role {role} login superuser password '{password}'")
    mart.engine = {**postgres, "user": role, "password": {"env": "SHOP_PASSWORD"}}
    mart.configure()
    project.close()
    done = project.cli("sync", "--env", "prod", status=status, SHOP_PASSWORD=PASSWORD)
    assert "marked" not in done.stdout + done.stderr
    assert [
        file for file in project.root.rglob("*") if file.is_file() and b"marked" in file.read_bytes()
    ] == []
    mart.engine = postgres
    mart.configure()
    if status == 0:
        assert mart.ids("orders") == [14]
