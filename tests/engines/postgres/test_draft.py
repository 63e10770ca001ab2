"""What survives a rebuild on PostgreSQL, and what its readers wait for."""

import threading
import uuid
from contextlib import closing

import pytest

from pipelines.engines.postgres.draft import PostgresDraft
from pipelines.execution import publish_checks
from tests.support.checked import ORDERS, Mart, dbt_model
from tests.support.samples import column_tests

ALL = f"select id, amount from {ORDERS}"
SQLX_ALL = 'select id, amount from ${ref("raw", "orders")}'


@pytest.fixture
def mart(project, postgres):
    yield Mart(project, postgres)
    project.close()


@pytest.fixture
def role(mart):
    name = f"reader_{uuid.uuid4().hex[:8]}"
    mart.sql(f"create role {name}")
    return name


def table(sql=ALL, **config):
    return dbt_model(sql, materialized="table", **config)


def indexes(mart, name):
    found = mart.sql(f"select indexdef from pg_indexes where schemaname = 'mart' and tablename = '{name}'")
    return sorted(definition.split(" USING btree ")[1] for (definition,) in found)


def may_read(mart, role, name):
    return mart.sql(f"select has_table_privilege('{role}', 'mart.{name}', 'select')") == [(True,)]


def leftovers(mart):
    return mart.sql(
        "select relname from pg_class where relname ~ '^pipelines_(next|retired|index|part)|__dbt_backup'"
    )


@pytest.mark.parametrize("reader", ["view", "materialized view"])
def test_what_others_added_survives_every_kind_of_rebuild(mart, role, reader):
    kinds = ["whole", "keyed", "plain", "rates", "x_whole", "stored"]

    def define(extra):
        mart.dbt(
            {
                "models/whole.sql": table(f"select *{extra} from {ORDERS}"),
                "models/keyed.sql": dbt_model(
                    f"select *{extra} from {ORDERS}",
                    materialized="incremental",
                    unique_key="id",
                    on_schema_change="append_new_columns",
                ),
                "models/plain.sql": f"select *{extra} from {ORDERS}",
                "models/stored.sql": dbt_model(ALL, materialized="materialized_view"),
                "seeds/rates.csv": "id,amount,more\n1,1,1\n2,2,2\n3,3,3\n"
                if extra
                else "id,amount\n1,1\n2,2\n",
            }
        ).sqlx(x_whole=f'config {{type: "table"}} select *{extra} from ${{ref("raw", "orders")}}').syncs()

    define("")
    mart.sql("create schema bi")
    for name in kinds:
        kind = {"plain": "view", "stored": "materialized view"}.get(name, "table")
        mart.sql(
            f"create {reader} bi.{name} as select id from mart.{name}; grant select on mart.{name} to {role};"
            f"comment on {kind} mart.{name} is 'It''s 100% ours'; comment on column mart.{name}.id is 'Key'"
        )
        if kind != "view":
            mart.sql(f"create unique index mine_{name} on mart.{name} (id)")
    mart.sql("insert into raw.orders values (3, 30)")
    define(", 1 as more")
    assert mart.project.build().ok
    for name in kinds:
        if reader != "view":
            mart.sql(f"refresh materialized view bi.{name}")
        assert mart.sql(f"select count(*) from bi.{name}") == [(3,)], name
        assert may_read(mart, role, name)
        described = f"select obj_description(t), col_description(t, 1) from to_regclass('mart.{name}') t"
        assert mart.sql(described) == [("It's 100% ours", "Key")]
        assert mart.sql(f"select to_regclass('mart.mine_{name}') is null") == [(name == "plain",)]
        assert name == "stored" or mart.sql(f"select count(more) from mart.{name}") == [(3,)]
    assert not leftovers(mart)


@pytest.mark.parametrize("pinned", [False, True])
def test_indexes_with_one_definition_do_not_stop_a_rebuild(mart, pinned):
    hooks = [f"create index {name} on {{{{ this }}}} (id)" for name in ("one", "two")]
    mart.dbt({"models/whole.sql": table(post_hook=hooks)}).syncs()
    mart.sql("create index mine on mart.whole (amount); create index yours on mart.whole (amount)")
    if pinned:
        mart.sql("create materialized view raw.pin as select id from mart.whole")
    assert mart.project.build().ok
    assert indexes(mart, "whole") == ["(amount)", "(amount)", "(id)", "(id)"]
    mart.dbt({"models/whole.sql": table()}).syncs()
    assert indexes(mart, "whole") == ["(amount)", "(amount)"]
    assert not leftovers(mart)


@pytest.mark.parametrize("pinned", [False, True])
def test_what_the_project_stops_asking_for_goes(mart, role, pinned):
    hooks = ["create index by_amount on {{ this }} (amount)", f"grant select on {{{{ this }}}} to {role}"]
    mart.dbt(
        {"models/whole.sql": table(indexes=[{"columns": ["id"], "unique": True}], post_hook=hooks)}
    ).syncs()
    if pinned:
        mart.sql("create materialized view raw.pin as select id from mart.whole")
    assert mart.project.build().ok
    assert (indexes(mart, "whole"), may_read(mart, role, "whole")) == (["(amount)", "(id)"], True)
    mart.sql("insert into raw.orders values (1, 11)")
    mart.dbt({"models/whole.sql": table()}).syncs()
    assert (indexes(mart, "whole"), may_read(mart, role, "whole")) == ([], False)
    assert not leftovers(mart)


@pytest.mark.parametrize("reader", ["view", "materialized view"])
def test_a_column_that_an_outside_view_needs_is_not_dropped(mart, reader):
    mart.dbt({"models/whole.sql": table()}).syncs()
    mart.sql(f"create {reader} raw.dashboard as select sum(amount) from mart.whole")
    report = mart.dbt({"models/whole.sql": table(f"select id from {ORDERS}")}).fails()
    assert "raw.dashboard" in report.failed["db/mart/whole"]
    assert mart.sql("select sum(amount) from mart.whole") == mart.sql("table raw.dashboard") == [(30,)]


def test_the_graphs_views_keep_answering_through_a_renamed_column(mart):
    views = {
        "models/inner.sql": "select id, {0} as value from {{{{ ref('whole') }}}}",
        "models/outer.sql": "select sum(value) as total from {{{{ ref('inner') }}}}",
    }
    mart.dbt(
        {"models/whole.sql": table(), **{name: sql.format("amount") for name, sql in views.items()}}
    ).syncs()
    mart.sql("create view raw.dashboard as table mart.outer")
    mart.dbt({"models/whole.sql": table(f"select id, 2 * amount as price from {ORDERS}")}).fails()
    assert mart.sql("table raw.dashboard") == [(30,)]
    mart.dbt({name: sql.format("price") for name, sql in views.items()}).syncs()
    assert mart.sql("table raw.dashboard") == [(60,)]
    assert not leftovers(mart)


def test_policies_and_foreign_keys_survive_and_nothing_cascades(mart):
    mart.dbt({"models/whole.sql": table(), "models/guarded.sql": table()}).syncs()
    mart.sql(
        "alter table mart.guarded enable row level security; create policy p on mart.guarded using (id = 1)"
    )
    for name in ("whole", "guarded"):
        mart.sql(
            f"alter table mart.{name} add primary key (id);"
            f"create table raw.on_{name} (id bigint references mart.{name} on delete cascade);"
            f"insert into raw.on_{name} values (1)"
        )
    mart.sql("insert into raw.orders values (3, 30)")
    mart.syncs()
    assert mart.ids("whole") == mart.ids("guarded") == [1, 2, 3]
    assert mart.sql("table raw.on_whole union all table raw.on_guarded") == [(1,), (1,)]
    assert mart.sql("select count(*) from pg_constraint where contype = 'f'") == [(2,)]
    assert mart.sql("select tablename from pg_policies") == [("guarded",)]


def test_a_procedure_in_a_hook_reads_the_new_version(mart):
    mart.sql(
        "create table raw.sizes (n bigint); create procedure raw.measure() language plpgsql as "
        "$$ begin insert into raw.sizes select count(*) from mart.whole; end $$"
    )
    mart.dbt(
        {"models/whole.sql": table(post_hook=["call raw.measure()", "create index i on {{ this }} (id)"])}
    ).syncs()
    mart.sql("insert into raw.orders values (3, 30)")
    mart.syncs()
    assert (mart.sql("table raw.sizes"), indexes(mart, "whole")) == ([(2,), (3,)], ["(id)"])


def test_readers_wait_for_neither_a_build_nor_its_checks(mart, monkeypatch):
    def models(extra):
        changing = {"materialized": "incremental", "unique_key": "id", "on_schema_change": "sync_all_columns"}
        return {
            "models/whole.sql": table(),
            "models/keyed.sql": dbt_model(f"select *{extra} from {ORDERS}", **changing),
            "models/stored.sql": dbt_model(ALL, materialized="materialized_view"),
            "models/tests.yml": column_tests(
                **dict.fromkeys(["whole", "keyed", "stored"], ("id", ["unique"]))
            ),
        }

    asserted = f'config {{type: "table", assertions: {{nonNull: ["id"]}}}} {SQLX_ALL}'
    mart.dbt(models("")).sqlx(x_whole=asserted).syncs()
    mart.sql("insert into raw.orders values (3, 30)")
    seen, run_check = {}, publish_checks.run_check

    def look_first(builder, check, staged=None):
        with closing(mart.project.workspace.engine("db").connect()) as link, link.cursor() as cursor:
            cursor.execute(f"set lock_timeout = 1; select count(*) from mart.{check.asset.split('/')[2]}")
            seen[check.asset] = cursor.fetchone()[0]
        return run_check(builder, check, staged)

    monkeypatch.setattr(publish_checks, "run_check", look_first)
    mart.dbt(models(", 1 as more")).syncs()
    assert list(seen.values()) == [2, 2, 2, 2]


def test_a_reader_that_never_lets_go_does_not_stop_a_rebuild(mart, monkeypatch):
    monkeypatch.setattr("pipelines.engines.postgres.draft._SWAP_PATIENCE_SECONDS", 0.1)
    mart.dbt({"models/whole.sql": table(indexes=[{"columns": ["id"]}])}).syncs()
    mart.sql("create index mine on mart.whole (amount); insert into raw.orders values (3, 30)")
    with closing(mart.project.workspace.engine("db").connect()) as link, link.cursor() as cursor:
        cursor.execute("begin; table mart.whole")
        mart.syncs()
    assert (mart.ids("whole"), indexes(mart, "whole")) == ([1, 2, 3], ["(amount)", "(id)"])
    assert not leftovers(mart)


def test_builds_side_by_side_can_each_grant_on_their_schema(mart, role):
    hook = f"grant usage on schema {{{{ this.schema }}}} to {role}"
    files = {f"models/{name}.sql": table(post_hook=hook) for name in "ab"}
    for name, seconds in ("a", 0.2), ("b", 0.8):
        files[f"tests/slow_{name}.sql"] = (
            f"select 1 from {{{{ ref('{name}') }}}}, pg_sleep({seconds}) where id < 0"
        )
    mart.dbt(files).project.sync()
    assert mart.project.build().ok
    assert mart.sql(f"select has_schema_privilege('{role}', 'mart', 'usage')") == [(True,)]


def test_builds_side_by_side_can_share_a_view(mart, monkeypatch):
    def define(columns):
        models = {f"models/{name}.sql": table(f"select {columns} from {ORDERS}") for name in "abc"}
        view = " union all ".join(f"select id from {{{{ ref('{name}') }}}}" for name in "abc")
        mart.dbt({**models, "models/every.sql": view}).syncs()

    define("id")
    together, pinned_by = threading.Barrier(3, timeout=60), PostgresDraft._pinned_by

    def then_wait(draft, keeps_columns):
        pin = pinned_by(draft, keeps_columns)
        if draft.table.name != "every":
            together.wait()
        return pin

    monkeypatch.setattr(PostgresDraft, "_pinned_by", then_wait)
    monkeypatch.setattr("pipelines.engines.postgres.replacing._LOCK_PATIENCE_SECONDS", 10)
    define("amount, id + 1 as id")
    assert mart.ids("every") == [2, 2, 2, 3, 3, 3]
    assert not leftovers(mart)


def test_hooks_after_the_commit_replace_what_they_made_before(mart):
    def define(visible):
        hooks = [
            "alter table {{ this }} add primary key (id)",
            "create index concurrently on {{ this }} (amount)",
            "alter table {{ this }} add constraint pair unique (id, amount)",
            f"create policy few on {{{{ this }}}} using (id = {visible})",
        ]
        late = [{"sql": sql, "transaction": False} for sql in hooks]
        mart.dbt({"models/whole.sql": table(post_hook=late)}).syncs()

    define(1)
    mart.sql("create table raw.child (id bigint references mart.whole)")
    define(2)
    assert indexes(mart, "whole") == ["(amount)", "(id)", "(id, amount)"]
    assert mart.sql("select qual from pg_policies") == [("(id = 2)",)]
    assert mart.sql("select count(*) from pg_constraint where contype = 'f'") == [(1,)]


def test_hooks_find_the_new_version_in_the_catalog_and_on_the_search_path(mart):
    key = """{% macro key() %}
        {% if execute and not run_query("select 1 from pg_indexes where tablename = 'keyed'").rows %}
        alter table {{ this }} add primary key (id) {% endif %} {% endmacro %}"""
    numbered = [
        "alter table {{ this }} add n serial",
        "select setval(pg_get_serial_sequence('{{ this }}', 'n'), 7)",
    ]
    mart.dbt(
        {
            "macros/key.sql": key,
            "models/keyed.sql": table(post_hook="{{ key() }}"),
            "models/bare.sql": table(post_hook=["set search_path to mart", "delete from bare where id = 1"]),
            "models/numbered.sql": table(post_hook=numbered),
        }
    ).syncs()
    assert mart.project.build().ok
    assert (indexes(mart, "keyed"), mart.ids("bare")) == (["(id)"], [2])
    assert mart.sql("select nextval(pg_get_serial_sequence('mart.numbered', 'n'))") == [(8,)]


@pytest.mark.parametrize("pinned", [False, True])
def test_partitions_statistics_and_computed_columns_are_made_again(mart, pinned):
    partitioned = """{% materialization partitioned, default %}
        {% if load_relation(this) %} {% do adapter.drop_relation(load_relation(this)) %} {% endif %}
        {% call statement('main') %}
          {% if not load_relation(this) %}
            create table {{ this }} (id bigint, amount bigint) partition by range (id);
            create table mart.rest partition of {{ this }} default;
          {% endif %}
          insert into {{ this }} {{ sql }}
        {% endcall %}
        {% do adapter.commit() %} {{ return({'relations': [this]}) }} {% endmaterialization %}"""
    hooks = [
        "create statistics mart.pairs on id, amount from {{ this }}",
        "alter table {{ this }} add n int generated always as identity",
        "alter table {{ this }} add twice bigint generated always as (2 * id) stored",
    ]
    mart.dbt(
        {
            "macros/partitioned.sql": partitioned,
            "models/split.sql": dbt_model(ALL, materialized="partitioned"),
            "models/whole.sql": table(post_hook=hooks),
        }
    ).syncs()
    if pinned:
        mart.sql("create materialized view raw.pin as select id from mart.split join mart.whole using (id)")
    mart.sql("insert into raw.orders values (3, 30)")
    mart.syncs()
    assert mart.ids("split") == mart.ids("rest") == [1, 2, 3]
    assert mart.sql("select sum(n), sum(twice) from mart.whole") == [(6, 12)]
    assert mart.sql("select stxname from pg_statistic_ext") == [("pairs",)]
    assert not leftovers(mart)


def test_widening_a_column_loses_nothing_of_other_peoples(mart):
    def define(width):
        sql = f"select id, 'a'::varchar({width}) as code from {ORDERS}"
        model = dbt_model(sql, materialized="incremental", unique_key="id")
        return mart.dbt({"models/plain.sql": model, "models/guarded.sql": model})

    define(2).syncs()
    mart.sql(
        "alter table raw.orders add primary key (id); create index on mart.plain (code);"
        "alter table mart.plain add foreign key (id) references raw.orders;"
        "alter table mart.guarded enable row level security; create view raw.codes as table mart.guarded"
    )
    report = define(9).fails()
    assert list(report.failed) == ["db/mart/guarded"] and "raw.codes" in report.failed["db/mart/guarded"]
    assert (indexes(mart, "plain"), len(mart.sql("table raw.codes"))) == (["(code)"], 2)
    assert mart.sql("select conrelid::regclass::text from pg_constraint where contype = 'f'") == [
        ("mart.plain",)
    ]


def test_the_graphs_own_view_does_not_keep_a_column_in_a_pinned_table(mart):
    mart.dbt({"models/whole.sql": table(), "models/every.sql": "select * from {{ ref('whole') }}"}).syncs()
    mart.sql("create materialized view raw.pin as select id from mart.whole")
    mart.dbt({"models/whole.sql": table(f"select id from {ORDERS}")}).syncs()
    assert sorted(mart.sql("table mart.every")) == [(1,), (2,)]
    assert not leftovers(mart)


def test_a_pre_operation_that_drops_or_truncates_its_table_leaves_it_to_readers(mart, monkeypatch):
    checked = 'assertions: {nonNull: ["id"]}'
    mart.sqlx(
        dropped=f'config {{type: "table", {checked}}} {SQLX_ALL} '
        "pre_operations { drop table if exists ${self()} }",
        emptied=f'config {{type: "incremental", {checked}}} {SQLX_ALL} '
        "pre_operations { ${when(incremental(), `truncate table ${self()}`)} }",
    ).syncs()
    mart.sql("create view raw.both as table mart.dropped union all table mart.emptied")
    mart.sql("insert into raw.orders values (3, 30)")
    seen, run_check = [], publish_checks.run_check

    def look_first(builder, check, staged=None):
        with closing(mart.project.workspace.engine("db").connect()) as link, link.cursor() as cursor:
            cursor.execute(f"set lock_timeout = 1; select count(*) from mart.{check.asset.split('/')[2]}")
            seen.append(cursor.fetchone()[0])
        return run_check(builder, check, staged)

    monkeypatch.setattr(publish_checks, "run_check", look_first)
    mart.syncs()
    assert (seen, mart.sql("select count(*) from raw.both")) == ([2, 2], [(6,)])
