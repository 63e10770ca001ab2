"""An append is neither lost nor doubled where its statements do not commit together."""

from dataclasses import replace

import pytest

from pipelines.engines.adapter.settings import AdapterSettings
from tests.engines.adapter.test_teams import shop


def appending(project, db, config=""):
    model = f"{{{{ config(materialized='incremental', {config}) }}}}"
    model += "select * from {{ source('raw', 'orders') }}"
    assert shop(project, db).write({"shop/models/Mart.sql": model}).sync().ok
    table = db.engine.render(
        project.workspace.names(create=False).relation(key := f"db/{db.schema}_out/Mart")
    )
    return key, table, lambda: sorted(row["id"] for row in db.engine.query(f"SELECT id FROM {table}"))


@pytest.mark.parametrize("engine_type", ["dbt-postgres", "snowflake"])
def test_what_a_pre_hook_did_is_not_taken_for_an_append_that_failed(project, open_database, engine_type):
    db = open_database(engine_type)
    db.put("fuse", {"id": ["1"]})
    is_postgres = engine_type == "dbt-postgres"
    prune = "{% if is_incremental() %} delete from {{ this }}; " + "commit" * is_postgres + "{% endif %}"
    fuse = f"select cast(id as int) from {db.schema}.fuse"
    key, _, rows = appending(project, db, f"pre_hook=[{'before_begin' * is_postgres}('{prune}'), '{fuse}']")
    db.engine.execute(f"UPDATE {db.schema}.orders SET id = 2")
    db.engine.execute(f"UPDATE {db.schema}.fuse SET id = 'blown'")
    assert "blown" in project.sync().failed[key]
    assert rows() == []
    db.engine.execute(f"UPDATE {db.schema}.fuse SET id = '1'")
    assert project.sync().ok
    assert rows() == [2]
    db.engine.drop_schema("pipelines_state")


def test_an_append_that_got_no_answer_is_not_sent_again_unless_someone_asks(
    project, open_database, monkeypatch
):
    stock = AdapterSettings.capabilities.fget
    orphaning = property(lambda self: replace(stock(self), orphans_appends=True))
    monkeypatch.setattr(AdapterSettings, "capabilities", orphaning)
    db = open_database("dbt-postgres")
    key, table, rows = appending(project, db)
    db.engine.execute(
        f"CREATE FUNCTION {db.schema}.works(id bigint) RETURNS boolean LANGUAGE sql AS 'SELECT true';"
        f"ALTER TABLE {table} ADD CHECK ({db.schema}.works(id))"
    )

    def fail(id_, how):
        define = f"CREATE OR REPLACE FUNCTION {db.schema}.works(id bigint) RETURNS boolean LANGUAGE sql AS"
        db.engine.execute(f"UPDATE {db.schema}.orders SET id = {id_}; {define} 'SELECT {how}'")
        assert key in project.sync().failed
        db.engine.execute(f"{define} 'SELECT true'")

    fail(2, "false")  # the server answered, so nothing is in doubt
    assert project.sync().ok

    fail(3, "pg_terminate_backend(pg_backend_pid())")
    for _ in range(2):
        assert f"run `pipelines build {key}`" in project.sync().failed[key]
    db.engine.execute(f"INSERT INTO {table} VALUES (3)")  # the statement lands after all
    assert project.sync().ok
    assert rows() == [1, 2, 3]

    fail(4, "pg_terminate_backend(pg_backend_pid())")
    assert "was cut off" in project.sync().failed[key]
    assert project.build(key).ok
    assert not project.sync().built
    assert rows() == [1, 2, 3, 4]
