"""Finding one table without listing the catalog."""

import duckdb

from pipelines.engines.duckdb.lookup import look_up


def test_a_name_is_found_within_a_transaction_which_goes_on(tmp_path):
    with duckdb.connect(tmp_path / "db.duckdb") as database:
        database.execute("""
            begin; create schema other; create table other.elsewhere (i int);
            create table "It's ""a.b"" c" (i int); create table plain (i int); create view seen as from plain;
            create table gone (i int); create view broken as from gone; drop table gone;
            create temp table shadowed (i int);
        """)
        expected = {
            ("main", "PLAIN"): "table",
            ("main", 'It\'s "a.b" c'): "table",
            ("other", "elsewhere"): "table",
            ("main", "seen"): "view",
            ("main", "broken"): "view",
            ("main", "gone"): "absent",
            ("main", "elsewhere"): "absent",
            ("nowhere", "plain"): "absent",
            ("main", "shadowed"): "unknown",
        }
        assert {name: look_up(database, "db", *name) for name in expected} == expected
        database.execute("commit")
        assert database.execute("from seen").fetchall() == []


def test_a_schema_is_not_taken_for_a_database_of_that_name(tmp_path):
    with duckdb.connect(tmp_path / "db.duckdb") as database:
        database.execute("create table plain (i int)")
        assert look_up(database, "db", "db", "plain") == "unknown"
        for schema in ("db", "system"):
            database.execute(f"create schema {schema}; create table db.{schema}.there (i int)")
            assert look_up(database, "db", schema, "there") in ("table", "unknown")
