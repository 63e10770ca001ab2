"""Which tables some SQL names, and how it reads the clock."""

import pytest

from pipelines.engines.duckdb.settings import DuckDBSettings
from pipelines.sql.clock import clock_reads
from pipelines.sql.mentions import mentions
from pipelines.sql.tokens import BIGQUERY, STANDARD, tokenize
from pipelines.tools.sql_inputs import sql_inputs


@pytest.mark.parametrize(
    ("sql", "read", "written"),
    [
        ("select a, b from s.t x, s.u join s.v on f(a, b) = 1, w where a in (1, c)", "s.t s.u s.v w", ""),
        (
            "with c as (from s.t), d(x) as (select 1) select * from c, d, lateral (select y from s.u)",
            "s.t s.u",
            "",
        ),
        ("select extract(day from at), a is distinct from b from (s.t join s.u using (id))", "s.t s.u", ""),
        ("with t as (select * from t), u as (select * from t) select * from u", "t", ""),
        ("with recursive t as (select 1 union select * from t) select * from t", "", ""),
        ("select * from (table s.t) x union all table s.u", "s.t s.u", ""),
        ("select distinct from_id, 'from s.no' from s.t -- from s.no\norder by a, b", "s.t", ""),
        ("select (select max(x) from s.u), y from s.t, unnest(a, b) group by a, b", "s.u s.t", ""),
        ("insert into s.log (a) select a from s.t; delete from s.old using s.u", "s.t s.u", "s.log s.old"),
        ("create table if not exists s.new as select 1; update s.t set a = 1, b = 2", "", "s.new s.t"),
    ],
)
def test_tables(sql, read, written):
    found = mentions(sql, tokenize(sql, STANDARD))
    assert [token.text for token in found.read] == read.split()
    assert [token.text for token in found.written] == written.split()


def test_files():
    sql = "from 'a.csv', read_parquet('b/*.parquet', union_by_name = true) join range(3) on true"
    files = mentions(sql, tokenize(sql, STANDARD)).files
    assert files == ["'a.csv'", "read_parquet('b/*.parquet', union_by_name = true)"]
    sql = 'from "data/a.csv", "s"."csv"'
    assert mentions(sql, tokenize(sql, STANDARD)).files == ["'data/a.csv'"]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select current_date as day", "date"),
        ("select * from t where at::date = now()::date", "date"),
        ("select * from t where at > date_trunc('day', now())", "date"),
        ("select * from t where day = cast(current_timestamp as date)", "date"),
        ("select extract(year from now()) as this_year, month(now()) as m", "date"),
        ("select generate_series('2020-01-01'::date, now(), '1 day') as day", "time"),
        ("select age(born) from t", "date"),
        ("select * from t where at > now() - interval '1 hour'", "time"),
        ("select * from t join u on u.until > current_timestamp", "time"),
        ("select date_diff('day', day, now()) from t", "time"),
        ("select now() - at as age from t", "time"),
        ("select case when until < now() then 1 end as ended from t", "time"),
        ("select * from t where at > (select now())", "time"),
        ("with c as (select now() - interval 1 day as cut) select * from t, c where at > c.cut", "time"),
        ("select id, now() as loaded_at, age(a, b) from t", None),
        ("select *, current_timestamp::timestamp loaded_at from t union all select *, now() from u", None),
        ("select cast(now() at time zone 'utc' as timestamp) as at from t order by at", None),
        (
            "with c as (select id, now() as at from t) select c.at from c where id > (select max(at))",
            None,
        ),
        ("select 'now()', now, 'today' from t -- current_date", None),
    ],
)
def test_the_clock(sql, expected):
    found = clock_reads(tokenize(sql, STANDARD))
    assert ("time" if found.time else "date" if found.dates else None) == expected


def test_a_date_may_name_its_zone():
    assert clock_reads(tokenize("SELECT CURRENT_DATE('Asia/Tokyo'), CURRENT_DATE()", BIGQUERY)).dates == {
        "Asia/Tokyo",
        "",
    }


@pytest.mark.parametrize(
    ("sql", "is_sent_again"),
    [
        (
            "select table_name from db.information_schema.tables where (lower(table_name) like 'a%')",
            True,
        ),
        ("select table_name from duckdb_tables()", True),
        ("select drop_it(table_name) from information_schema.tables", False),
        ("select 1 from information_schema.tables; drop view v", False),
        ("insert into log select table_name from information_schema.tables", False),
        ("select n_live_tup from pg_stat_user_tables", False),
        ("select nextval('s') from raw.t", False),
    ],
)
def test_only_a_harmless_catalog_query_is_sent_again(sql, is_sent_again):
    assert sql_inputs(sql, DuckDBSettings.capabilities, "duckdb").is_catalog_query is is_sent_again
