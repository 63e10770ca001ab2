"""What the grammar finds in a statement. `{}` is the name that it writes."""

import pytest
import sqlglot
from sqlglot import exp

from pipelines.sql import parser
from pipelines.sql.parser import parse

LONG = " + ".join(["amount"] * 500)
WRITES = {
    "postgres": [
        "delete /* old rows */ from only {} where id = 1",
        "insert into {} as t (a) values (1) on conflict (a) do update set a = 2",
        "update {} set a = (select 1 for update)",
        "merge into {} t using b.s on true when matched then delete when not matched then insert values (1)",
        "with gone as (delete from {} returning *) select * from gone",
        "with recursive r (n) as (select 1) search depth first by n, m set o delete from {}",
        "with recursive r (n) as (select 1) cycle n, m set c using p, s as (select 1), delete from {}",
        "with a as not materialized (select 1), b as (select 2) update {} set a = 1",
        f"with a as (select {LONG}), b as (insert into {{}} select {LONG}) select {LONG}",
        f"select {LONG} into unlogged table {{}} from b.s",
        f"select {LONG}; truncate {{}} restart identity",
        "select e'\\''; drop table if exists {} cascade",
        "/* /* nested */ ; */ drop materialized view {}",
        "copy {} (a, b) from '/data/rows.txt'",
        "copy (delete from {} returning *) to stdout",
        "explain (analyze, buffers) delete from {}",
        "explain analyze verbose insert into {} values (1)",
        "prepare p (int) as delete from {} where id = $1",
        "create or replace function {}() returns int language sql as $$ select 2; $$",
        "create function {}() returns int begin atomic select case when true then 1 end; select 2; end",
        "create unique index concurrently if not exists i on only {} using btree (a)",
        "create index on {} (a)",
        "create trigger t after insert or update of a on {} for each row execute function b.f()",
        "create policy p on {} for select using (true)",
        "create rule r as on delete to {} do instead (select 1; select 2)",
        "drop trigger if exists t on {}",
        "drop function {}(int, text)",
        "alter table if exists only {} add column inherit int, add check (a > 0) no inherit",
        "alter sequence {} owned by none",
        "comment on column {}.a is 'drop table b.s'",
        "comment on constraint c on {} is null",
        "grant select (a, b), update on table {} to reader with grant option",
        "revoke grant option for all privileges on {} from public",
        "refresh materialized view concurrently {}",
        "vacuum (full, analyze) {}",
        "cluster {} using i",
        "reindex (verbose) table concurrently {}",
        "lock table {} in exclusive mode",
        "select setval('{}', 1)",
        "select pg_catalog.setval(pg_get_serial_sequence('{}', 'id'), 1)",
    ],
    "duckdb": [
        "insert or replace into {} by name from b.s",
        "pragma create_fts_index('{}', 'id', 'body', overwrite = 1)",
        "pragma drop_fts_index({})",
        "create or replace macro {}(a) as table from b.s",
        "create table {} as pivot b.s on a using sum(b)",
        "create table {} as unpivot b.s on a, b into name n value v",
        "create table {} (id int, at_ timestamp with time zone)",
        "create view {} as select 1 as into, * from unnest([1]) with ordinality as t (a, n)",
    ],
    "risingwave": [
        "set background_ddl = true; create materialized view if not exists {} as select 1",
        "create table {} (a int) append only with (connector = 'kafka') format plain encode json",
        "create subscription if not exists {} from b.s with (retention = '1D')",
        "alter materialized view {} set parallelism = 2",
    ],
    "bigquery": [
        "declare a array<date>; set (a) = (select as struct []); merge {} using b.s on false",
        "create or replace table {} partition by d options (description = '''a; b''') as (select 1)",
        "call bq.refresh_materialized_view('{}')",
        "if true then delete {} where true; end if",
        "drop search index i on {}",
        "drop all row access policies on {}",
    ],
    "spark": ["insert overwrite table {} partition (d) select `a;b` from b.s"],
}
SECOND_TARGETS = [
    "truncate a.own, {}",
    "drop table a.own, {}",
    "grant select on a.own, {} to reader",
    "alter table a.own attach partition {} default",
    "alter table a.own inherit {}",
    "create statistics a.own (ndistinct) on a, (extract(day from b)) from {}",
    "alter table a.own swap with {}",
    "alter table a.own append from {}",
    "alter table a.own move partition 1 to table {}",
    "alter table a.own exchange partition (day = 1) with table {}",
    "create or replace iceberg table {} as select 1",
    "create or refresh streaming table {} as select 1",
    "refresh streaming table {}",
    "alter table a.t set schema out",
    "alter sequence a.own owned by {}.id",
    "create table a.own () inherits (a.parent, {})",
    "create table a.own partition of {} default",
    "create table a.own (id int default nextval('{}'))",
    "create table a.own as (with d as (delete from {} returning *) select * from d)",
    "create sink a.own into {} from b.s",
    "create trigger t after insert on a.own for each statement delete from {}",
]
HARMLESS = """
    begin isolation level serializable; savepoint a; rollback to a; commit; set local work_mem = '1GB';
    reset all; show tables; analyze out.t; vacuum analyze out.t; checkpoint; explain (select 1);
    lock out.t in access share mode; select 'delete from out.t' -- ; drop table out.t
    ; select * from dblink('other', 'select 1') as t (a int); copy out.t to stdout; table out.t; (select 1);
    select a as update, insert(b, 1) from out.t for update; wait materialized view out.t; flush
"""
UNKNOWN = [
    "create role reader",
    "grant admin to reader",
    "grant connect on database db to reader",
    "alter default privileges grant select on tables to reader",
    "alter system set fsync = off",
    "alter table all in tablespace a set tablespace b",
    "drop owned by reader",
    "drop database db",
    "vacuum full",
    "cluster",
    "commit prepared 'a'",
    "begin delete from out.t",
    "create schema a create table out.t ()",
    "create sink a.own from b.s with (connector = 'kafka')",
    "create persistent secret (type s3)",
    "import database 'folder'",
    "select * from sqlite_attach('other.db', overwrite = true)",
    "pragma import_database('folder')",
    "copy from database a to b",
    "copy a.own to program 'true'",
    'delete from U&"out".t',
    "select setval(name, 1) from b.s",
    f"select {LONG}, dblink_exec('other', 'select 1')",
    "select * from dblink('other', 'delete from t') as t (a text)",
    "select * from pg_logical_slot_get_changes('slot', null, null)",
    "execute immediate 'select 1'",
    "select 'never closed; drop table out.t",
]


def targets(script, dialect="postgres"):
    statements = parse(script, dialect)
    assert not any(statement.problem for statement in statements), (script, statements)
    return [str(target) for statement in statements for target in statement.targets]


@pytest.mark.parametrize("dialect", WRITES)
def test_it_finds_what_a_statement_writes(dialect):
    for template in WRITES[dialect]:
        assert targets(template.format("out.t"), dialect) == ["out.t"], template


def test_it_finds_every_target_of_a_statement_with_several():
    for template in SECOND_TARGETS:
        assert "out.t" in targets(template.format("out.t")), template


@pytest.mark.parametrize("name", ["OUT.T", '"out"."t"', "out . t", 'out/**/.--\n"t"'])
def test_a_names_spelling_does_not_hide_it(name):
    assert targets(f"delete from {name}") == ["out.t"]


def test_reads_and_session_statements_write_nothing():
    assert targets(HARMLESS) == []


def test_what_no_rule_covers_has_a_problem():
    assert [script for script in UNKNOWN if not parse(script, "postgres")[-1].problem] == []


def test_it_agrees_with_sqlglot_on_the_changes_of_rows_that_both_read():
    compared = 0
    for template in WRITES["postgres"]:
        try:
            trees = sqlglot.parse(script := template.format("out.t"), "postgres")
        except sqlglot.errors.SqlglotError:
            continue
        changes = [
            node for tree in trees for node in tree.find_all(exp.Insert, exp.Update, exp.Delete, exp.Merge)
        ]
        if tables := [table for node in changes if node.this and (table := node.this.find(exp.Table))]:
            assert [f"{table.db}.{table.name}" for table in tables] == targets(script), script
            compared += 1
    assert compared >= 6


def test_it_does_not_matter_where_the_reading_of_a_query_stops():
    for padding in range(50):
        clauses = f"a as (select {'1, ' * padding}-1), b (x, y) as not materialized (select {LONG})"
        assert targets(f"create table out.t as (with {clauses} select 1)") == ["out.t"]
        (export,) = parse(f"with c as (copy (with {clauses} from a) to 'a.csv') select 1", "duckdb")[
            0
        ].exports
        assert export.text == "'a.csv'"


def test_a_long_query_is_read_only_as_far_as_it_could_write(monkeypatch):
    read, scan = [], parser.scan
    monkeypatch.setattr(
        parser, "scan", lambda *given: (read.append(token) or token for token in scan(*given))
    )
    script = f"set a = 1; /* note */ create table out.t as (select {LONG}, ')' from b.s);\n"
    first, second = parse(script, "duckdb")
    assert (first.text, second.text, str(second.targets[0])) == ("set a = 1", script[10:], "out.t")
    assert len(read) < 60
