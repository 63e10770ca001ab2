"""A large stream is followed by the storage's statistics, and is scanned only by exact looks."""

from contextlib import closing

from pipelines.core import hints
from pipelines.core.graph import Relation
from tests.support.checked import ORDERS, dbt_model
from tests.support.large import STREAM, Large, transfer


def scans(database):
    """Checksums of a whole table. A transfer also hashes the rows that it selects."""
    return sum("md5(" in sql and "sum(" in sql.lower() for sql in database.statements)


def test_a_new_row_is_copied_with_no_checksum_and_other_changes_follow(project, database, monkeypatch):
    with closing(Large(project, database.table, monkeypatch)) as large:
        large.dbt({"models/live.sql": dbt_model(f"select * from {ORDERS}", materialized="materialized_view")})
        large.wire(transfer("orders", STREAM) + transfer("live", "db/mart/live"))

        def is_copied():
            return (
                large.rows("copy.orders", "far") == large.rows("copy.live", "far") == large.rows("raw.orders")
            )

        before = scans(database)
        large.insert(100)
        assert [len(report.built) for report in large.look()] == [2] and not large.look()
        assert is_copied() and scans(database) == before > 0
        for change in (
            "insert into raw.orders values (-1, 1, 0)",
            "update raw.orders set amount = 77 where id = 7",
            "delete from raw.orders where id = 8",
        ):
            large.sql(change)
            assert large.look() and is_copied(), change
        # Beside a row above the cursor, they wait for the exact look.
        large.sql("delete from raw.orders where id = 9; update raw.orders set amount = 0 where id = 10")
        large.insert(101)
        assert large.look() and not is_copied()
        assert large.settle() and is_copied()


def test_an_append_runs_once_for_a_change_and_not_for_compaction(project, database, monkeypatch):
    with closing(Large(project, database.table, monkeypatch)) as large:
        large.dbt(
            {"models/log.sql": dbt_model(f"select count(*) as n from {ORDERS}", materialized="incremental")}
        )
        large.wire("").insert(100)
        assert [list(report.built) for report in large.look()] == [["db/mart/log"]]
        signals = type(project.workspace.engine("db").signals)

        def compacted(*arguments, real=signals.hints):
            return {table: hint._replace(token="compacted") for table, hint in real(*arguments).items()}

        monkeypatch.setattr(signals, "hints", compacted)
        assert not any(report.built for report in large.look()) and not large.look()
        large.sql("delete from raw.orders where id < 3")  # which these statistics do not show
        assert not large.look() and large.settle() == ["db/mart/log"]
        assert large.sql("select n from mart.log order by n") == [(19,), (20,), (21,)]


def test_a_source_is_as_large_as_the_views_that_it_feeds(engine, monkeypatch):
    engine.execute("""
        CREATE SOURCE topic (id int) WITH (connector = 'kafka') FORMAT PLAIN ENCODE JSON;
        CREATE TABLE more (id int);
        CREATE MATERIALIZED VIEW live AS SELECT id FROM topic UNION ALL SELECT id FROM more
    """)
    topic, seen = Relation("public", "topic"), []
    monkeypatch.setattr(hints, "LARGE_ROWS", 2)
    for _ in range(3):
        engine.execute("INSERT INTO more VALUES (1)")
        seen.append(engine.signals.hints({topic: None}).get(topic))
    assert not seen[0] and seen[1].token != seen[2].token and seen[2].rows == 3
