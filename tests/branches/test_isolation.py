"""A branch changes nothing outside itself, on real engines."""

import json
from pathlib import Path

import pytest

from pipelines.core.errors import UsageError
from pipelines.sql.guard import Guard, Refused
from pipelines.sql.scope import Leeway
from tests.support import servers
from tests.support.project import Project
from tests.support.servers import engines_toml
from tests.support.shop import command

FILES = {
    "dbt/dbt_project.yml": "name: shop\nprofile: shop\n",
    "dbt/models/sources.yml": "sources: [{name: raw, tables: [{name: events}]}]",
    "dbt/models/orders.sql": "{{ config(materialized='table') }}\n"
    "select id from {{ source('raw', 'events') }}",
}
SET_UP = """
    create schema raw; create table raw.events (id int); insert into raw.events values (1), (2), (3);
    create schema audit; create schema other;
    create table other.kept (id int); create table other.open (id int)
"""
POSTGRES_SET_UP = """
    create table audit.log (id serial primary key, note text); create sequence mart.numbers;
    grant select on mart.orders to pg_monitor; comment on table mart.orders is 'kept';
    create function mart.rate() returns int language sql as 'select 1';
    create function mart.purge() returns void language sql as 'delete from mart.orders';
    create function mart.tidy() returns void language sql as 'select mart.purge()';
    create function mart.rewind() returns bigint language sql as $$ select setval('mart.numbers', 7) $$;
    create function mart.take() returns bigint language sql as $$ select nextval('mart.numbers') $$;
    create function mart.note() returns void language plpgsql
      as $$ begin /* before the commit; */ raise debug 'copy rows to %', 1; end $$;
    create index by_event on raw.events (id);
    create procedure mart.run(statement text) language plpgsql as 'begin execute statement; end';
    create function mart.drain() returns trigger language plpgsql
      as 'begin delete from raw.events; return null; end'
"""
POSTGRES_STATE = """
    select array(select id from mart.orders order by 1) as orders,
      array(select id from raw.events order by 1) as events,
      mart.rate(), (select last_value + is_called::int as next from mart.numbers),
      obj_description('mart.orders'::regclass),
      array(select concat(oid::regclass, relacl) from pg_class
        where relnamespace::regnamespace::text in ('mart', 'raw', 'other', 'public') order by 1) as tables,
      (select count(*) from pg_proc where pronamespace = 'mart'::regnamespace) as functions,
      (select count(*) from pg_default_acl where defaclnamespace <> 'b_mart'::regnamespace) as defaults,
      (select count(*) from pg_roles) as roles,
      (select count(*) from pg_namespace where nspname !~ '^pg_') as schemas
"""


def open_site(folder, engine, set_up=""):
    """Production is built, and so is the branch `b`."""
    toml = 'branch_may_write = ["db/audit", "db/other/open", "db/mart_meta", "./shared"]\n' + engines_toml(
        db=engine
    )
    site = Project(folder).write(
        {**FILES, "pipelines.toml": toml + '[projects.shop]\npath = "dbt"\nschema = "mart"'}
    )
    site.sql("db", SET_UP)
    site.env = "prod"
    assert site.build().ok
    site.sql("db", set_up or "select 1")
    site.env = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIPELINES_BRANCH", "b")
        assert site.build().ok
        yield site
    site.close()


@pytest.fixture(scope="module")
def pg(tmp_path_factory):
    folder = tmp_path_factory.mktemp("isolation")
    with servers.database("postgres", folder) as table:
        yield from open_site(folder, table, POSTGRES_SET_UP)


@pytest.fixture(scope="module")
def duck(tmp_path_factory):
    yield from open_site(tmp_path_factory.mktemp("isolation"), {"type": "duckdb"})


def guard_of(site):
    return Guard(site.workspace.engine("db"), site.workspace.names(create=False))


def ids(site, table):
    return [row["id"] for row in site.sql("db", f"select id from {table} order by 1")]


def is_refused(site, sql):
    try:
        command(site, "sql", "db", sql)
    except Refused as error:
        return "--env prod" in str(error)
    return False


def build(site, body="select 1 as id", file="report.sql", **config):
    """The error of a model on the branch, or None."""
    for old in site.root.glob("dbt/models/report.*"):
        old.unlink()
    settings = ", ".join(
        f"{name}={json.dumps(value)}" for name, value in {"materialized": "table", **config}.items()
    )
    site.write(
        {f"dbt/models/{file}": body if file.endswith(".py") else f"{{{{ config({settings}) }}}} {body}"}
    )
    return next(iter(site.build("db/mart/report").failed.values()), None)


@pytest.mark.parametrize(
    "sql",
    [
        "delete /* old rows */ from mart.orders where id = 1",
        "create or replace function mart.rate() returns int language sql as 'select 2'",
        "revoke select on mart.orders from pg_monitor",
        "select * into mart.copied from b_mart.orders",
        "truncate b_mart.orders, mart.orders",
        "insert into other.kept values (1)",
        "create schema if not exists fresh",
        "select setval('mart.numbers', 7)",
        "copy mart.orders to '/no/such/orders.csv'",
        # Only the engine can tell what these write.
        "create table stray (id int)",
        "set local search_path = mart; delete from orders",
        "set local search_path = mart; revoke select on orders from pg_monitor",
        "select mart.tidy()",
        "select mart.rewind()",
        "select mart.take()",
        "create index if not exists absent on raw.events (id)",
        "create table if not exists kept (id int)",
        "create view b_mart.v as table raw.events; delete from b_mart.v",
        "create trigger t after delete on b_mart.orders execute function mart.drain(); "
        "delete from b_mart.orders",
        "create rule r as on delete to b_mart.orders do delete from raw.events; delete from b_mart.orders",
        "do $$ begin execute 'trunc' || 'ate mart.orders'; end $$",
        "call mart.run('drop table other.kept')",
        "call mart.run('drop function mart.purge')",
        "call mart.run('drop schema other cascade')",
        "call mart.run('create schema fresh')",
        "call mart.run('create table other.fresh ()')",
        "call mart.run('alter table other.kept set schema b_mart')",
        "call mart.run('revoke select on mart.orders from pg_monitor')",
        "call mart.run('comment on table mart.orders is null')",
        "call mart.run('create role intruder')",
        "call mart.run('alter default privileges grant select on tables to pg_monitor')",
        "call mart.run($$create or replace function mart.rate() returns int language sql as 'select 2'$$)",
        "do $$ begin grant delete on mart.orders to pg_monitor; exception when others then null; end $$",
        "call mart.run($$select setval('mart.numbers', 7)$$)",
    ],
)
def test_postgres_refuses_a_write_however_it_is_made(pg, sql):
    before = pg.sql("db", POSTGRES_STATE)
    with pytest.raises(Refused, match="branch_may_write") as refusal:
        guard_of(pg).execute(sql)
    assert str(refusal.value).split('"')[1] in sql
    assert pg.sql("db", POSTGRES_STATE) == before
    assert ids(pg, "b_mart.orders") == [1, 2, 3]


def test_code_that_commits_runs_only_where_anything_may_be_written(pg):
    sql = "do $$ begin insert into other.kept values (1); commit; delete from other.kept; end $$"
    with pytest.raises(Refused, match="runs code with commit,"):
        guard_of(pg).execute(sql)
    told, guard = [], Guard(pg.workspace.engine("db"), pg.workspace.names(create=False), Leeway.ANYTHING)
    guard.on_write = lambda statement, table: told.append(table)
    guard.execute(sql)
    assert told == [None]


def test_ordinary_hooks_run_on_postgres(pg):
    hooks = [
        "grant usage on schema {{ this.schema }} to pg_monitor; grant select on {{ this }} to pg_monitor",
        "alter default privileges in schema {{ this.schema }} grant select on tables to pg_monitor",
        "analyze {{ this }}; analyze {{ source('raw', 'events') }}; set work_mem = '8MB'",
        "drop index if exists by_id; create index by_id on {{ this }} (id desc)",
        "drop table if exists scratch; create temp table scratch as select mart.rate() + 1 as id",
        "insert into {{ this }} select id from scratch; delete from scratch; drop table scratch",
        "create schema if not exists {{ target.schema }}_meta",
        "create table if not exists {{ target.schema }}_meta.runs (id int)",
        "create extension if not exists plpgsql; create schema if not exists raw",
        "do $$ begin create temp table t (id serial); drop table t; "
        "grant insert on {{ this }} to pg_monitor; end $$",
        "call mart.run('insert into {{ this }} values (3)'); select mart.note()",
        "create index if not exists by_event on raw.events (id); create table if not exists other.kept ()",
        "insert into audit.log (note) values ('built'); insert into other.open values (1)",
        {"sql": "vacuum analyze {{ this }}", "transaction": False},
        {"sql": "create index concurrently by_id_too on {{ this }} ((id + 1))", "transaction": False},
    ]
    for _ in range(2):  # the second build replaces a table
        assert build(pg, post_hook=hooks, indexes=[{"columns": ["id"]}]) is None
    assert (ids(pg, "b_mart.report"), ids(pg, "audit.log"), ids(pg, "other.open")) == (
        [1, 2, 3],
        [1, 2],
        [1, 1],
    )


def test_dbt_is_watched_wherever_it_sends_sql(pg):
    before = pg.sql("db", POSTGRES_STATE)
    assert '"select mart.tidy()" would write to production: mart.orders' in build(
        pg, post_hook="select mart.tidy()"
    )
    assert "mart.orders" in build(pg, post_hook={"sql": "select mart.tidy()", "transaction": False})
    assert "mart.orders" in build(pg, "select mart.tidy()::text as id")
    assert "mart.orders" in build(
        pg, "{% do adapter.add_query('delete from mart.orders') if execute %} select 1"
    )
    pg.write(
        {
            "dbt/dbt_project.yml": FILES["dbt/dbt_project.yml"]
            + "on-run-start: commit; select mart.tidy(); commit"
        }
    )
    try:
        assert "mart.orders" in build(pg)
    finally:
        pg.write(FILES)
    assert pg.sql("db", POSTGRES_STATE) == before


def test_ci_leaves_a_queue_to_production(pg):
    hook = "delete from {{ source('raw', 'events') }} where id in (select id from {{ this }})"
    assert 'add "db/raw/events" to branch_may_write' in build(pg, post_hook=hook)
    done = command(pg, "ci")
    assert (done.exit_code, "branch_may_write" in done.output, ids(pg, "raw.events")) == (1, True, [1, 2, 3])


def test_a_feeder_does_not_write_a_servers_stream(pg, project):
    stream = '[streams."db/raw/flights"]\nfeeder = "pipelines.example.replay"\n'
    engines = (pg.root / "pipelines.toml").read_text().partition("[projects")[0]
    transfer = '[transfers."db/copies/flights"]\nfrom = "db/raw/flights"\n'
    project.write({"pipelines.toml": engines + stream + transfer})
    with pytest.raises(Refused, match='add "db/raw/flights" to branch_may_write'):
        project.sync()
    assert "flights" not in pg.workspace.engine("db").tables("raw")


def test_sql_on_a_server_writes_only_to_the_branch(pg, monkeypatch):
    for sql in ("delete from mart.orders", "delete from raw.events", "select mart.tidy()"):
        assert is_refused(pg, sql), sql
    assert command(pg, "sql", "db", "create table b_mart.mine (); select mart.rate()").exit_code == 0
    monkeypatch.setenv("PIPELINES_BRANCH", "main")
    assert is_refused(pg, "select mart.tidy()")
    assert (ids(pg, "mart.orders"), ids(pg, "raw.events")) == ([1, 2, 3], [1, 2, 3])


def test_sql_on_a_local_engine_loads_samples_and_keeps_productions_models(duck):
    for sql in ("delete from mart.orders", "use mart; delete from db.orders", "drop schema mart cascade"):
        assert is_refused(duck, sql), sql
    samples = (
        "create schema new; create table new.t as select 4 as id; create table mart.sample as from new.t"
    )
    assert command(duck, "sql", "db", f"{samples}; update raw.events set id = id").exit_code == 0
    assert (ids(duck, "mart.orders"), ids(duck, "mart.sample")) == ([1, 2, 3], [4])


def test_duckdb_is_asked_about_search_paths_and_triggers(duck):
    duck.sql("db", "create table b_mart.t (id int)")
    duck.sql("db", "create trigger drain after insert on b_mart.t for each statement delete from raw.events")
    for sql in (
        "use mart; delete from orders",
        "create table stray (id int)",
        "insert into b_mart.t values (1)",
    ):
        with pytest.raises(Refused):
            guard_of(duck).execute(sql)
    guard_of(duck).execute("create temp table orders as select 1 as id; use mart; delete from orders")
    guard_of(duck).execute("use b_mart; create table more (id int); insert into more values ($id)", {"id": 5})
    assert [ids(duck, table) for table in ("mart.orders", "raw.events", "b_mart.more")] == [[1, 2, 3]] * 2 + [
        [5]
    ]


def test_duckdb_passes_over_what_exists_and_makes_nothing_outside_the_branch(duck):
    made = [
        "macro if not exists %s(a) as a",
        "type if not exists %s as enum ('a')",
        "sequence if not exists %s",
    ]
    made += ["table if not exists other.%s (id int)", "index if not exists %s on raw.events (id)"]
    for number, each in enumerate(made):
        duck.sql("db", f"create {each % f'old_{number}'}")
        with pytest.raises(Refused):
            guard_of(duck).execute(f"create {each % 'new'}")
    assert build(duck, pre_hook=[f"create {each % f'old_{n}'}" for n, each in enumerate(made)]) is None
    duck.sql("db", "drop index raw.old_4")

    attach = f"attach if not exists '{duck.root}/crm.duckdb' as crm"
    for each in ("schema if not exists crm.new", "table if not exists crm.main.new (id int)"):
        assert "Refused on a branch" in build(duck, pre_hook=[attach, f"create {each}"])


def test_a_python_model_is_guarded(duck):
    def model(line):
        body = f"def model(dbt, session):\n    rows = dbt.ref('orders')\n    {line}\n"
        return build(duck, body + "    return session.sql('select id + 1 as id from rows')\n", "report.py")

    for line in (
        "session.execute('delete from mart.orders')",
        "session.sql('delete from mart.orders')",
        "session.cursor().execute(query='delete from mart.orders')",
        "rows.insert_into('mart.orders')",
        "session.table('mart.orders').insert([4])",
    ):
        assert "would write to production: mart.orders" in model(line), line
    assert (
        model(
            "import duckdb; duckdb.connect().sql('create table t (a int)'); rows.to_parquet('rows.parquet')"
        )
        is None
    )
    assert (ids(duck, "b_mart.report"), ids(duck, "mart.orders")) == ([2, 3, 4], [1, 2, 3])
    assert not (duck.root / "dbt/rows.parquet").exists()


def test_files_are_the_branchs_own_and_clean_removes_them(duck, monkeypatch):
    def define(amount):
        external = "{{ config(materialized='external', %s) }} select %d as id, 'a' as part"
        hook = "copy {{ this }} to 'hook.csv'; insert into {{ this }} from 'hook.csv'; "
        hook += "copy {{ this }} to '../shared/a.csv'"
        table = f'{{{{ config(materialized="table", post_hook="{hook}") }}}}'
        duck.write(
            {
                "shared/.keep": "",
                "dbt/dbt_project.yml": FILES["dbt/dbt_project.yml"]
                + "on-run-start: '{{ register_upstream_external_models() }}'",
                "dbt/models/files.yml": "sources: [{name: files, tables: [{name: t}], "
                "meta: {external_location: '../placed.parquet'}}]",
                "dbt/models/reader.sql": "{{ config(materialized='table') }} from {{ source('files', 't') }}",
                "dbt/models/report.sql": f"{table} select {amount} as id",
                "dbt/models/placed.sql": external % (f"location='{duck.root}/placed.parquet'", amount),
                "dbt/models/unplaced.sql": external % ("format='csv'", amount),
                "dbt/models/split.sql": external
                % ("location='split', options={'partition_by': 'part', 'overwrite': 1}", amount),
            }
        )
        for report in (duck.build("db/mart/placed"), duck.sync()):
            assert report.ok, report.failed

    def files():
        found = (path for kind in ("csv", "parquet") for path in duck.root.rglob(f"*.{kind}"))
        return {path: path.read_bytes() for path in found if path.parent.name != "shared"}

    (duck.root / "dbt/models/report.py").unlink(missing_ok=True)
    command(duck, "clean", "--yes")
    duck.env = "prod"
    define(10)
    duck.env, production = None, files()
    define(98)
    define(99)
    assert ids(duck, "b_mart.reader") == [99]
    assert [ids(duck, f"b_mart.{name}") for name in ("placed", "unplaced", "split", "report")] == [
        [99]
    ] * 3 + [[99, 99]]
    assert len(production) == 4 and len(files()) == 8 and production.items() <= files().items()
    assert "99" in Path(duck.root, "shared/a.csv").read_text()
    assert is_refused(duck, f"copy (select 1) to '{duck.root}/placed.parquet'")
    command(duck, "clean", "--yes")
    assert files() == production

    duck.write({"dbt/models/later.sql": "from {{ ref('placed') }}"})
    monkeypatch.setenv("PIPELINES_DEFER", "true")
    define(10)
    assert ids(duck, "b_mart.later") == [10] and "placed" not in duck.workspace.engine("db").tables("b_mart")


@pytest.mark.parametrize(
    ("entry", "problem"), [("audit", "engine/schema"), ("dbb/audit", "Did you mean 'db'")]
)
def test_a_bad_entry_is_explained(project, entry, problem):
    project.write(
        {"pipelines.toml": f'branch_may_write = ["{entry}"]\n' + engines_toml(db={"type": "duckdb"})}
    )
    with pytest.raises(UsageError, match=f"branch_may_write: .*{problem}"):
        project.workspace  # noqa: B018
