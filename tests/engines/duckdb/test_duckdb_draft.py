"""What survives when a table on DuckDB is replaced."""

import duckdb
import pytest

from pipelines.engines.duckdb import attachments
from tests.support.checked import ORDERS, Mart, dbt_model
from tests.support.servers import database

ALL = f"select id, amount from {ORDERS}"
SQLX_ALL = 'select id, amount from ${ref("raw", "orders")}'


@pytest.fixture
def mart(project, tmp_path):
    with database("duckdb", tmp_path) as engine:
        yield Mart(project, engine)


def attach(mart, table):
    mart.sql(
        f'create unique index "{table} id" on mart.{table} (id); comment on index mart."{table} id" is \'i\';'
        f"create index {table}_amount on mart.{table} ((amount + 1));"
        f"comment on table mart.{table} is 'it''s'; comment on column mart.{table}.amount is 'cents'"
    )


def attached(mart, table):
    where = f"where schema_name = 'mart' and table_name = '{table}'"
    return mart.sql(
        f"select index_name, comment from duckdb_indexes() {where} union all "
        f"select '', comment from duckdb_tables() {where} and comment <> '' union all "
        f"select column_name, comment from duckdb_columns() {where} and comment <> '' order by all"
    )


def everything(table):
    return sorted([("", "it's"), ("amount", "cents"), (f"{table} id", "i"), (f"{table}_amount", None)])


def test_indexes_and_comments_survive_an_adoption_a_rebuild_and_a_seeds_edit(mart):
    tables = ["whole", "rates", "x_whole"]
    mart.sql("create schema mart")
    for table in tables:
        mart.sql(f"create table mart.{table} as from raw.orders")
        attach(mart, table)
    mart.dbt({"models/whole.sql": dbt_model(ALL, materialized="table")})
    mart.sqlx(x_whole=f'config {{type: "table"}} {SQLX_ALL}')
    for new in (3, 4):
        mart.sql(f"insert into raw.orders values ({new}, 1)")
        assert len(mart.dbt({"seeds/rates.csv": f"id,amount\n{new},1\n"}).syncs().built) == 3
        assert [attached(mart, table) for table in tables] == list(map(everything, tables))


def test_what_the_project_stops_asking_for_goes(mart):
    docs = "models: [{name: whole, description: ours, columns: [{name: id, description: ours}]}]"
    asked = {
        "indexes": [{"columns": ["amount"]}],
        "persist_docs": {"relation": True, "columns": True},
        "post_hook": "create index hooked on {{ this }} (id, amount)",
    }
    mart.dbt({"models/whole.sql": dbt_model(ALL, materialized="table", **asked), "models/docs.yml": docs})
    mart.sqlx(
        x_whole=f'config {{type: "table", description: "ours", columns: {{id: "ours"}}}} {SQLX_ALL}'
    ).syncs()
    for table in ("whole", "x_whole"):
        mart.sql(f"comment on column mart.{table}.amount is 'theirs'")
    mart.sql("insert into raw.orders values (3, 30)")
    mart.syncs()
    assert (len(attached(mart, "whole")), len(attached(mart, "x_whole"))) == (5, 3)
    mart.sql("insert into raw.orders values (4, 40)")
    mart.dbt({"models/whole.sql": dbt_model(ALL, materialized="table")})
    mart.sqlx(x_whole=f'config {{type: "table"}} {SQLX_ALL}').syncs()
    assert attached(mart, "whole") == attached(mart, "x_whole") == [("amount", "theirs")]


def test_an_incremental_that_loses_a_column_keeps_its_other_indexes(mart):
    def write(columns):
        config = {"materialized": "incremental", "unique_key": "id", "on_schema_change": "sync_all_columns"}
        mart.dbt({"models/keyed.sql": dbt_model(f"select {columns} from {ORDERS}", **config)})
        config = 'config {type: "incremental", uniqueKey: ["id"], onSchemaChange: "SYNCHRONIZE"}'
        mart.sqlx(x_keyed=f"{config} {SQLX_ALL.replace('id, amount', columns)}").syncs()

    write("id, amount")
    for table in ("keyed", "x_keyed"):
        attach(mart, table)
        mart.sql(f"drop index mart.{table}_amount")  # DuckDB drops no column that has an index
    write("id, 1 as added")
    for table in ("keyed", "x_keyed"):
        assert attached(mart, table) == [("", "it's"), (f"{table} id", "i")]


def test_a_unique_index_that_the_new_rows_break_is_named(mart):
    mart.dbt({"models/whole.sql": dbt_model(ALL, materialized="table")}).syncs()
    attach(mart, "whole")
    mart.sql("insert into raw.orders values (1, 1)")
    assert "unique index whole id" in mart.fails().failed["db/mart/whole"]
    assert mart.ids("whole") == [1, 2]


@pytest.mark.parametrize("tool", ["dbt", "sqlx"])
def test_a_column_change_that_breaks_an_outside_view_is_refused(mart, tool):
    def write(columns):
        if tool == "sqlx":
            own = f'config {{type: "view"}} select {columns} from ${{ref("t")}}'
            return mart.sqlx(t=f'config {{type: "table"}} {SQLX_ALL.replace("id, amount", columns)}', own=own)
        table = dbt_model(f"select {columns} from {ORDERS}", materialized="table")
        return mart.dbt(
            {"models/t.sql": table, "models/own.sql": f"select {columns} from {{{{ ref('t') }}}}"}
        )

    write("id, amount").syncs()
    mart.sql(
        "create schema bi; create view bi.star as from mart.t;"
        "create view bi.sums as select amount from bi.star;"
        "create view bi.ids as select id from mart.own;"
        "create table bi.gone (x int); create view bi.broken as from mart.t, bi.gone; drop table bi.gone"
    )
    assert "would break the view bi.sums" in write("id").fails().failed["db/mart/t"]
    assert mart.sql("from bi.sums order by 1") == [(10,), (20,)]
    mart.sql("drop view bi.sums")
    mart.syncs()
    assert mart.sql("from bi.star order by 1") == mart.sql("from bi.ids order by 1") == [(1,), (2,)]


def test_the_catalog_is_not_read_for_each_model(mart, monkeypatch):
    monkeypatch.setattr("pipelines.engines.duckdb.file._HOLD_SECONDS", 600)
    mart.dbt({f"models/m{n}.sql": dbt_model(ALL, materialized="table") for n in range(4)}).syncs()
    mart.sql("insert into raw.orders values (3, 30)")
    reads, read = [], attachments._indexes
    monkeypatch.setattr(attachments, "_indexes", lambda *given: reads.append(1) or read(*given))
    assert (len(mart.syncs().built), len(reads)) == (4, 1)


def test_hooks_may_write_to_an_attached_database(mart):
    hooks = {
        "pre_hook": "attach ':memory:' as side; create table side.t as select 7 as id; commit; begin",
        "post_hook": "attach 'out.duckdb' as o; commit; begin; create table o.t as from {{ this }}; detach o",
    }
    mart.dbt({"models/whole.sql": dbt_model("from side.t", materialized="table", **hooks)}).syncs()
    with duckdb.connect(mart.project.root / "dbt/out.duckdb") as exported:
        assert exported.sql("from t").fetchall() == mart.sql("from mart.whole") == [(7,)]


def test_a_table_that_a_contracts_foreign_key_refers_to_is_rebuilt(mart):
    column = "{{name: {}, columns: [{{name: id, data_type: bigint, constraints: [{}]}}]}}"
    parent = column.format("parent", "{type: primary_key}")
    child = column.format("child", """{type: foreign_key, to: "ref('parent')", to_columns: [id]}""")
    config = {"materialized": "table", "contract": {"enforced": True}}
    models = {
        "models/parent.sql": dbt_model(f"select id from {ORDERS}", **config),
        "models/child.sql": dbt_model("select id from {{ ref('parent') }}", **config),
        "models/keys.yml": f"models: [{parent}, {child}]",
    }
    mart.dbt(models).syncs()
    mart.sql("update raw.orders set id = id + 1")
    mart.syncs()
    assert mart.ids("child") == [2, 3]
    assert mart.sql("select table_name from duckdb_constraints() where constraint_type = 'FOREIGN KEY'")
