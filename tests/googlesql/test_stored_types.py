"""Tables that dbt or another tool wrote."""

from contextlib import nullcontext
from datetime import date, datetime
from decimal import Decimal

import pytest

from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Relation
from tests.googlesql.support import typed, utc


@pytest.fixture
def foreign(db):
    db.engine.execute("""
        CREATE TABLE d.t ("Small" INTEGER, price DECIMAL(18,3), ratio REAL, seen TIMESTAMP,
          id UUID, span INTERVAL);
        INSERT INTO d.t VALUES (2000000000, 1.005, 0.5, '2020-01-01 02:30:00',
          '00000000-0000-0000-0000-000000000001', '1 day')
    """)
    return db


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("small + SMALL", 4000000000),
        ("price / 7", Decimal("0.143571429")),
        ("ratio / 3", 0.5 / 3),
        ("RIGHT(id, 2)", "01"),
        ("seen", datetime(2020, 1, 1, 2, 30)),
        ("seen = TIMESTAMP '2020-01-01 02:30:00'", True),
        ("seen = DATETIME '2020-01-01 02:30:00'", True),
        ("seen = '2020-01-01 03:30:00+01'", True),
        ("seen BETWEEN '2020-01-01' AND CURRENT_TIMESTAMP()", True),
        ("COALESCE(MAX(seen), TIMESTAMP '1970-01-01')", utc(2020, 1, 1, 2, 30)),
        ("UNIX_SECONDS(seen)", 1577845800),
        ("DATE(seen, 'America/New_York')", date(2019, 12, 31)),
        ("TIMESTAMP(seen, '+01')", utc(2020, 1, 1, 1, 30)),
        ("TIMESTAMP_DIFF(seen, '2020-01-01 01:59:00', HOUR)", 0),
        ("DATETIME_DIFF(seen, '2020-01-01 01:59:00', HOUR)", 1),
        ("TIMESTAMP_TRUNC(seen, DAY) = TIMESTAMP '2020-01-01'", True),
        ("FORMAT_TIMESTAMP('%R %Z', seen)", "02:30 UTC"),
    ],
)
def test_columns_act_as_their_bigquery_types(foreign, expression, expected):
    assert typed(foreign.rows(f"SELECT {expression} FROM d.t")) == typed([(expected,)])


def test_a_timestamp_is_written_to_a_naive_column_as_utc(foreign):
    foreign.run("UPDATE d.t SET seen = TIMESTAMP '2021-01-01 00:00:00+02' WHERE TRUE")
    assert foreign.engine.query("SELECT seen FROM d.t") == [{"seen": datetime(2020, 12, 31, 22)}]


def test_a_type_that_bigquery_lacks_passes_through(foreign):
    foreign.run("CREATE TABLE d.copy AS SELECT * FROM d.t")
    columns = foreign.engine.columns(Relation("d", "copy"))
    assert (columns["Small"].upper(), columns["span"].upper()) == ("BIGINT", "INTERVAL")
    with pytest.raises(PipelinesError, match=r"(?i)span.*interval"):
        foreign.rows("SELECT span * 2 FROM d.t")


def test_duckdbs_own_types(db):
    if not db.duckdb:
        pytest.skip("PostgreSQL has none of these types")
    db.engine.execute("""
        CREATE TABLE d.t AS SELECT sum(7) AS total,
          [{'a b': 1, 'at': TIMESTAMP '2020-01-01', 'r': 0.5::FLOAT}] AS items,
          'x'::ENUM('x') AS kind, 0.123456789012::DECIMAL(38,12) AS wide
    """)
    query = """SELECT total / 2, items[0].`a b` << 40, UNIX_SECONDS(items[0].at), items[0].r,
        kind || '!', wide FROM d.t"""
    assert db.rows(query) == [(3.5, 2**40, 1577836800, 0.5, "x!", Decimal("0.123456789012"))]
    db.run("UPDATE d.t SET total = 1, kind = 'x' WHERE wide > 0.1")
    assert db.rows("SELECT total, CAST(wide AS NUMERIC) FROM d.t") == [(1, Decimal("0.123456789"))]


@pytest.fixture
def big(db):
    if not db.duckdb:
        pytest.skip("`pull` writes only to DuckDB")
    db.engine.execute("""
        CREATE TABLE d.t AS SELECT 1.000000000001::DECIMAL(37,18) AS b, {'b': b} AS s,
          9e18::DECIMAL(37,18) AS large, 2::DECIMAL(37,3) AS product FROM range(2)
    """)
    return db


def test_a_bignumeric_keeps_its_decimals(big):
    query = """SELECT SUM(b), MAX(b + 1.5 - NUMERIC '0.5'), MIN(-s.b), COUNTIF(b > 1), MAX(COALESCE(b, 0)),
        MAX(CAST(b AS STRING)), MAX(CAST(b AS NUMERIC)), MAX(CAST(b AS FLOAT64)), MAX(product * 2) FROM d.t"""
    exact = map(Decimal, ("2.000000000002", "2.000000000001", "-1.000000000001", "2", "1.000000000001"))
    assert big.rows(query) == [(*exact, "1.000000000001", 1, 1.000000000001, 4)]


def test_what_a_bignumeric_would_lose_is_refused_even_in_a_later_table(big):
    big.run("CREATE TABLE d.later AS SELECT *, b + 1 AS more FROM d.t")
    for expression in ("b * 2", "s.b / 3", "AVG(more)", "ROUND(b, 10)", "SUM(large)", "b + 1e-19"):
        with pytest.raises(PipelinesError, match=r"BIGNUMERIC.* is not supported"):
            big.rows(f"SELECT {expression} FROM d.later")


def test_a_table_is_not_replaced_or_dropped_by_a_name_in_another_case(db):
    db.run("CREATE TABLE d.t AS SELECT 1 AS v")
    for statement in ("DROP TABLE IF EXISTS d.T", "CREATE OR REPLACE TABLE d.T AS SELECT 2 AS v"):
        with pytest.raises(PipelinesError, match="only in case") if db.duckdb else nullcontext():
            db.run(statement)
    assert db.rows("SELECT v FROM d.t") == [(1,)]
