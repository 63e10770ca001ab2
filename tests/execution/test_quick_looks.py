"""Large tables are built on quick looks, and the exact looks then leave what `sync` would."""

import random
import threading
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from pipelines.core.graph import Relation
from pipelines.core.hints import Ranges, Sums
from pipelines.core.requests import sync_request
from pipelines.execution.executor import execute
from pipelines.sensors import pacing
from pipelines.tools.transfer.builder import TransferBuilder
from pipelines.tools.transfer.kept_sums import KeptSums
from pipelines.tools.transfer.reading import Reader
from pipelines.worker.lookout import Lookout
from tests.support.checked import ORDERS, dbt_model
from tests.support.dev_server import eventually
from tests.support.large import COLUMNS, STREAM, Large, keyed, transfer
from tests.support.samples import column_tests
from tests.support.servers import database, postgres

ENGINES = pytest.mark.parametrize("engine_type", ["duckdb", "postgres"])
X_KEYED = (
    'config {type: "incremental", uniqueKey: ["id"], assertions: {nonNull: ["amount"]}} '
    f'select {COLUMNS} from ${{ref("orders")}} '
    f"${{when(incremental(), `except distinct select {COLUMNS} from ${{self()}}`)}}"
)


@pytest.fixture
def large(engine_type, project, tmp_path, monkeypatch):
    with database(engine_type, tmp_path) as engine, closing(Large(project, engine, monkeypatch)) as large:
        yield large


@contextmanager
def own_server(engine_type, folder):
    """Yields the engine, and its cluster if it has one."""
    if engine_type == "duckdb":
        with database(engine_type, folder) as engine:
            yield engine, None
    else:
        cluster = postgres.Cluster()
        yield cluster.table("postgres"), cluster
        cluster.stop()


@contextmanager
def running(lookout, watches):
    """Yields the event that wakes each stream."""
    woken = {key: threading.Event() for key in watches}
    for key, watch in watches.items():
        lookout.add(watch, lambda: True, woken[key])
    lookout.start()
    try:
        yield woken
    finally:
        lookout.stopped.set()
        lookout.join()


def count_ways_of_reading(monkeypatch):
    used, real = Counter(), dict(vars(Reader))
    for name in ("known_changes", "written_since_bookmark"):

        def spy(self, *arguments, name=name, **named):
            reading = real[name](self, *arguments, **named)
            by_key = "attempt" in named and named["attempt"].changed_rows
            used["keys" if by_key else name] += bool(reading)
            return reading

        monkeypatch.setattr(Reader, name, spy)
    return used


@ENGINES
def test_no_change_is_missed_for_good_and_none_is_appended_twice(engine_type, project, tmp_path, monkeypatch):
    chance, used = random.Random(2027), count_ways_of_reading(monkeypatch)
    with (
        own_server(engine_type, tmp_path) as (engine, cluster),
        closing(Large(project, engine, monkeypatch)) as db,
    ):
        db.sql("create table raw.refunds as select * from raw.orders")
        gone = f"delete from {{{{ this }}}} where id not in (select id from {ORDERS})"
        log = "select count(*) as n from {{ source('raw', 'refunds') }}"
        db.dbt(
            {
                "models/keyed.sql": keyed(),
                "models/pruned.sql": keyed(post_hook=gone),
                "models/log.sql": dbt_model(log, materialized="incremental"),
            }
        ).sqlx(x_keyed=X_KEYED)
        copies = {
            ("far", "keyed"): "mart.keyed",
            ("db", "x_keyed"): "mart.x_keyed",
            ("far", "pruned"): "mart.pruned",
            ("db", "orders"): "raw.orders",
        }
        transfers = (transfer(name, f"db/{t.replace('.', '/')}", to) for (to, name), t in copies.items())
        db.wire('[streams."db/raw/refunds"]\ncursor = "at_"\n' + "".join(transfers))

        def some():
            return f"id % 7 = {chance.randrange(7)}"

        def restart():
            if cluster:
                cluster.crash_and_restart()
            db.restart_watching()

        changes = [
            lambda: db.insert(db.clock + 100),
            lambda: db.sql(f"update raw.orders set amount = amount + 1, at_ = {db.tick()} where {some()}"),
            lambda: db.sql(f"insert into raw.orders values ({-db.tick()}, 1, 0)"),  # a late row
            lambda: db.sql(f"update raw.orders set amount = amount + 1 where {some()}"),
            lambda: db.sql(f"delete from raw.orders where {some()}"),
            lambda: db.project.sql("far", f"update copy.keyed set amount = -1 where {some()}"),
            lambda: db.sql(f"delete from copy.orders where {some()}"),
            lambda: cluster and db.sql("select pg_stat_reset()"),
            restart,
        ]
        deck = chance.sample(changes, len(changes)) + chance.sample(changes[:5], 5)
        for turn in range(7):
            for change in (deck.pop(), deck.pop()):
                change()
            db.insert(db.clock + 100)
            db.sql(f"update raw.refunds set at_ = {db.tick()} where id = 1")
            assert all(report.ok for report in db.look())
            assert db.rows("copy.keyed", "far")[-1] == db.rows("raw.orders")[-1]
            if turn % 2:  # this is undone before any exact look, and the quick one may have built it
                db.sql("update raw.orders set amount = -amount where id = (select max(id) from raw.orders)")
                db.insert(-1000 - turn)
                db.look()
                db.sql("update raw.orders set amount = -amount where id = (select max(id) from raw.orders)")
            db.syncs() if turn % 3 == 2 else db.settle()

            source = db.rows("raw.orders")
            assert db.rows("mart.pruned") == source
            assert set(db.rows("mart.keyed")) >= set(source) <= set(db.rows("mart.x_keyed"))
            for (to, name), table in copies.items():
                assert db.rows(f"copy.{name}", to) == db.rows(table), (turn, name)
            assert not db.syncs().built
            assert db.sql("select count(*) from mart.log") == [(turn + 2,)]
    assert used["keys"] and used["known_changes"], used
    assert bool(used["written_since_bookmark"]) == bool(cluster), used


@ENGINES
def test_a_new_row_reaches_the_copy_with_no_scan_of_ours(large, engine_type, monkeypatch):
    checks = column_tests(keyed=("amount", ["not_null"]))
    large.dbt({"models/keyed.sql": keyed(unique_key='"id"'), "models/s.yml": checks})
    large.wire(transfer("keyed", "db/mart/keyed", "db"))
    with no_scans(monkeypatch):
        large.insert(100)
        large.sql(f"update raw.orders set amount = 0, at_ = {large.tick()} where id = 3")
        [report] = large.look()
        assert report.ok, report.failed
        assert report.built["db/copy/keyed"].metadata["rows_moved"] == 2
        assert not large.look()
    assert large.rows("copy.keyed") == large.rows("raw.orders")
    # The signals that were worked out from the written rows are those that a scan gives.
    [report] = large.look(exact=True)
    copy = report.built["db/copy/keyed"]
    read_again = 2 if engine_type == "postgres" else 0  # the rows whose versions are new since the last scan
    assert (copy.changed, copy.metadata["rows_moved"]) == (False, read_again)
    assert not large.settle()


@ENGINES
def test_a_row_edited_after_its_check_is_not_copied(large, monkeypatch):
    large.dbt({"models/keyed.sql": keyed(), "models/s.yml": column_tests(keyed=("amount", ["not_null"]))})
    large.wire(transfer("keyed", "db/mart/keyed"))
    read = Reader.known_changes

    def edit_first(*arguments, **named):
        large.sql("update mart.keyed set amount = null where id = 100")
        return read(*arguments, **named)

    monkeypatch.setattr(Reader, "known_changes", edit_first)
    large.insert(100)
    [report] = large.look()
    assert "far/copy/keyed" in report.failed
    assert len(large.rows("copy.keyed", "far")) == 20


@ENGINES
def test_a_table_that_is_rebuilt_whole_is_built_once_for_a_change(large):
    large.dbt({"models/total.sql": dbt_model(f"select count(*) as n from {ORDERS}", materialized="table")})
    large.wire("").insert(100)
    assert [list(report.built) for report in large.look()] == [["db/mart/total"]]
    assert not large.look() and not large.settle()


@pytest.mark.parametrize("engine_type", ["postgres"])
def test_sync_finds_changed_rows_by_their_versions_and_deletes_by_the_count(large, monkeypatch):
    used = count_ways_of_reading(monkeypatch)
    large.sql("alter table raw.orders add column price numeric default 1.5")
    large.wire(transfer("orders", STREAM))

    def copied(change):
        large.sql(change)
        moved = large.syncs().built["far/copy/orders"].metadata["rows_moved"]
        assert large.rows("copy.orders", "far") == large.rows("raw.orders")
        return moved

    assert copied("update raw.orders set amount = 0 where id in (3, 4)") == 2
    assert used["written_since_bookmark"] == 1
    copied("delete from raw.orders where id = 5; insert into raw.orders values (50, 0, 0)")
    copied("update raw.orders set id = 60 where id = 6")
    copied("update raw.orders set price = 1e-15 where id = 7")  # more places than its type had
    assert large.project.sql("far", "select price > 0 as kept from copy.orders where id = 7")[0]["kept"]
    large.sql("delete from raw.orders where id = 8; insert into raw.orders values (9, 0, 0)")
    assert "a duplicate key (id = 9)" in large.fails().failed["far/copy/orders"]


def test_postgres_gets_indexes_on_the_keys_that_we_merge_on(project, tmp_path, monkeypatch):
    with database("postgres", tmp_path) as engine:
        large = Large(project, engine, monkeypatch, rows=30_000, least_rows=250_000)
        large.dbt({"models/keyed.sql": keyed()}).wire(transfer("keyed", "db/mart/keyed", "db"))
        large.insert(0)
        large.syncs()
        large.project.build(full_refresh=True)
        indexed = large.sql("select schemaname from pg_indexes where indexdef like '%(id)' order by 1")
        large.close()
    assert indexed == [("copy",), ("mart",), ("pipelines_state",)]


def test_a_new_row_has_postgres_scan_none_of_the_large_tables(project, tmp_path, monkeypatch):
    newer = "{% if is_incremental() %}where at_ > (select max(at_) from {{ this }}){% endif %}"
    config = {"materialized": "incremental", "unique_key": "id", "indexes": [{"columns": ["at_"]}]}
    with database("postgres", tmp_path) as engine:
        large = Large(project, engine, monkeypatch, rows=200_000, least_rows=50_000)
        large.dbt({"models/keyed.sql": dbt_model(f"select * from {ORDERS} {newer}", **config)})
        large.wire(transfer("keyed", "db/mart/keyed", "db"))

        large.sql("delete from mart.keyed where id = 1")
        large.syncs()  # which compares checksums, and keeps their sums

        def rows_scanned():
            large.close()
            project.close()  # a connection reports its statistics as it ends
            others = "select count(*) from pg_stat_activity where datname = current_database()"
            eventually(lambda: large.sql(others) == [(1,)])
            return large.sql("select sum(seq_tup_read) from pg_stat_user_tables")[0][0]

        before = rows_scanned()
        large.insert(0)
        assert [len(report.built) for report in large.look()] == [2]
        assert rows_scanned() - before < 1000


@pytest.mark.parametrize("engine_type", ["postgres"])
def test_a_key_that_becomes_null_is_reported(large):
    large.wire(transfer("orders", STREAM))
    large.sql("update raw.orders set id = null where id = 5")
    assert "a NULL key" in large.fails().failed["far/copy/orders"]


@pytest.mark.parametrize(("engine_type", "more"), [("postgres", ""), ("duckdb", "append_only = true\n")])
def test_a_duplicate_above_the_cursor_leaves_no_trace_once_it_is_deleted(large, more):
    large.wire(transfer("orders", STREAM) + more).insert(3, amount=-1)
    large.look()
    large.sql("delete from raw.orders where amount = -1")
    large.syncs()
    assert large.rows("copy.orders", "far") == large.rows("raw.orders")


@pytest.mark.parametrize("engine_type", ["duckdb"])
def test_a_transfer_without_a_key_copies_once_for_a_change(large):
    large.wire(f'[transfers."far/copy/orders"]\nfrom = "{STREAM}"\n').insert(100)
    assert [list(report.built) for report in large.look()] == [["far/copy/orders"]]
    assert not large.settle()


@pytest.mark.parametrize("engine_type", ["duckdb"])
def test_a_change_that_an_exact_look_found_is_not_forgotten_while_its_tables_are_busy(large):
    large.wire(transfer("orders", STREAM)).sql("update raw.orders set amount = 0 where id = 3")
    assert not large.look(exact=True, busy=True)
    assert large.settle() == ["far/copy/orders"]


def test_a_table_of_few_wide_rows_is_copied_as_a_large_one(project, tmp_path, monkeypatch):
    used = count_ways_of_reading(monkeypatch)
    with (
        database("postgres", tmp_path) as engine,
        closing(Large(project, engine, monkeypatch, rows=2000, least_rows=4000)) as large,
    ):
        large.sql("alter table raw.orders add note text; update raw.orders set note = repeat('x', 500)")
        large.wire(transfer("orders", STREAM)).insert(0)
        large.look()
        large.settle()
        assert large.rows("copy.orders", "far") == large.rows("raw.orders")
    assert used["known_changes"] and used["written_since_bookmark"], used


PYTHON_BELOW = """
import dagster as dg

@dg.asset(deps=[dg.AssetKey(["db", "mart", "keyed"])])
def notify(): ...

defs = dg.Definitions(assets=[notify])
"""
OWN_MATERIALIZATION = """
{% materialization log, default %}
  {% call statement('main') %}create table if not exists {{ this }} as {{ sql }}{% endcall %}
  {{ adapter.commit() }}{{ return({'relations': [this.incorporate(type='table')]}) }}
{% endmaterialization %}
"""


@pytest.mark.parametrize("engine_type", ["duckdb"])
@pytest.mark.parametrize("below", ["python", "materialization"])
def test_code_that_may_append_does_not_follow_an_estimate(large, below):
    large.dbt({"models/keyed.sql": keyed()})
    if below == "python":
        config = 'definitions = "notifying"\n' + (large.project.root / "pipelines.toml").read_text()
        large.project.write({"pipelines.toml": config, "notifying.py": PYTHON_BELOW})
    else:
        log = dbt_model("select * from {{ ref('keyed') }}", materialized="log")
        large.dbt({"macros/log.sql": OWN_MATERIALIZATION, "models/log.sql": log})
    workspace = large.project.workspace
    request = sync_request(workspace.graph)
    assert execute(workspace, request).ok
    large.insert(100)
    assert "db/mart/keyed" in execute(workspace, replace(request, quick=True)).built
    assert not execute(workspace, request).built


@pytest.mark.parametrize("engine_type", ["duckdb"])
def test_among_many_streams_a_write_that_no_hint_shows_starts_the_wait_for_an_exact_look(large):
    for name in "abc":
        large.sql(f"create table raw.{name} as select * from raw.orders")
    large.wire("".join(f'[streams."db/raw/{name}"]\n' for name in "abc") + transfer("orders", STREAM))
    with running(Lookout("db"), large.watches) as woken:
        eventually(woken[STREAM].is_set)
        woken[STREAM].clear()
        large.sql("update raw.orders set amount = 0 where id = 3")
        eventually(woken[STREAM].is_set)


@pytest.mark.parametrize("engine_type", ["duckdb"])
def test_a_quiet_stream_beside_a_busy_one_is_woken_by_its_own_rows_alone(large, monkeypatch):
    large.sql("create table raw.quiet as select 1 as id")
    large.wire('[streams."db/raw/quiet"]\n' + transfer("orders", STREAM))
    lookout = Lookout("db")
    sweeps, real = [], lookout._sweep
    monkeypatch.setattr(lookout, "_sweep", lambda *given: (real(*given), sweeps.append(1)))
    lookout.note_look("db/raw/quiet", 1, found_work=False)
    with running(lookout, large.watches) as woken:
        quiet = woken["db/raw/quiet"]
        eventually(lambda: sweeps)
        for each in (sweeps, *woken.values()):
            each.clear()
        lookout.note_look(STREAM, 0.01, found_work=True)
        large.insert(100)
        eventually(lambda: sweeps and woken[STREAM].is_set())
        assert not quiet.is_set()
        large.sql("insert into raw.quiet values (2)")
        eventually(quiet.is_set)


@pytest.mark.parametrize("engine_type", ["duckdb"])
def test_a_write_to_another_table_puts_off_the_scan_and_one_to_the_stream_does_not(large, monkeypatch):
    large.wire(transfer("orders", STREAM))
    watch, scans, real = large.watches[STREAM], [], pacing.ExactLooks.scanning
    monkeypatch.setattr(pacing.ExactLooks, "scanning", lambda *given: scans.append(1) or real(*given))
    monkeypatch.setattr(pacing, "_SHARE_WHILE_SILENT", 1e-9)
    large.sql("create table raw.other as select 1 as n")
    assert not watch.decide(lambda *_: ()).request and not scans

    engine, table = large.project.workspace.engine("db"), Relation("raw", "orders")
    layouts = [engine.signals.layout(table)]
    for amount in range(4, 10):  # the blocks are reused, and the lowest and highest values stay
        large.sql(f"update raw.orders set amount = {amount} where id = 3")
        layouts.append(engine.signals.layout(table))
    assert None not in layouts and len(set(layouts)) == len(layouts)
    assert watch.decide(lambda *_: ()).request and scans


@pytest.mark.parametrize("engine_type", ["duckdb"])
def test_each_git_branch_gets_its_own_exact_look(large, git):
    large.project.env = None
    git("checkout", "-b", "one")
    large.wire(transfer("orders", STREAM, "db"))
    git("checkout", "-b", "two")
    large.sql("update raw.orders set amount = 0 where id = 3")
    large.settle()
    git("checkout", "one")
    assert large.settle() == ["db/copy/orders"]


@ENGINES
def test_a_transfer_that_is_told_of_changed_ranges_leaves_the_rest_to_an_exact_look(large, monkeypatch):
    large.wire(transfer("orders", STREAM))
    large.sql("update raw.orders set amount = 0 where id in (3, 15); delete from raw.orders where id = 4")
    large.sql("insert into raw.orders values (-1, 0, 5)")
    told = {"changed_ranges": Ranges("at_", [("2", "6")]), "may_follow_cursor": False}
    with monkeypatch.context() as patch:
        patch.setattr(
            TransferBuilder,
            "build",
            lambda *a, real=TransferBuilder.build: real(*a[:2], replace(a[2], **told)),
        )
        large.syncs()
    assert set(large.rows("copy.orders", "far")) ^ set(large.rows("raw.orders")) == {
        (15, 0, 15),
        (15, 15, 15),
    }
    large.syncs()
    assert large.rows("copy.orders", "far") == large.rows("raw.orders")


@contextmanager
def no_scans(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Sums, "signal", property(lambda self: pytest.fail("A table was scanned.")))
        patch.setattr(Reader, "compared", lambda *_, **__: pytest.fail("The source was compared."))
        yield


def unseen_changes(large):
    """A late row, an update that leaves the cursor alone, and a delete. Each is made as it is yielded."""
    yield large.sql("insert into raw.orders values (-1, 1, 0)")
    yield large.sql("update raw.orders set amount = 77 where id = 7")
    yield large.sql("delete from raw.orders where id = 8")


@pytest.mark.parametrize(("engine_type", "key"), [("postgres", None), ("duckdb", "id")])
def test_an_incremental_below_a_copy_of_the_stream_sees_whole_commits_once(large, key):
    sql = """select * from {{ source('copy', 'orders') }}
        {% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}"""
    log = dbt_model(sql, materialized="incremental", unique_key=key)
    sources = "sources: [{name: copy, tables: [{name: orders}]}]"
    large.dbt({"models/copy.yml": sources, "models/log.sql": log}).wire(transfer("orders", STREAM, "db"))
    large.sql(f"insert into raw.orders values (101, 0, 3), (102, 0, {large.tick()})")  # the first is late
    assert [list(report.built) for report in large.look()] == [["db/copy/orders", "db/mart/log"]]
    assert not large.settle() and not large.syncs().built
    assert large.rows("mart.log") == large.rows("raw.orders")


@ENGINES
def test_the_keys_of_an_incremental_reach_a_transfer_through_views_that_go_row_by_row(large, monkeypatch):
    used = count_ways_of_reading(monkeypatch)
    views = {
        "renamed": "with k as (select * from {{ ref('keyed') }}) "
        "select id as no, amount * 2 as twice, at_ from k",
        "shown": "select no as id, twice as amount, at_ from {{ ref('renamed') }} where twice >= 0",
        "ranked": "select id, count(*) over () as amount, at_ from {{ ref('other') }}",
    }
    large.dbt({f"models/{name}.sql": dbt_model(sql, materialized="view") for name, sql in views.items()})
    checks = column_tests(keyed=("amount", ["not_null"]), shown=("amount", ["not_null"]))
    other = keyed().replace(ORDERS, "{{ source('raw', 'refunds') }}")
    large.sql("create table raw.refunds as select * from raw.orders")
    large.dbt({"models/keyed.sql": keyed(), "models/other.sql": other, "models/s.yml": checks})
    copies = "".join(transfer(name, f"db/mart/{name}") for name in ("shown", "ranked"))
    large.wire(f'[streams."db/raw/refunds"]\ncursor = "at_"\n{copies}')

    def is_copied(name):
        return large.rows(f"copy.{name}", "far") == large.rows(f"mart.{name}")

    large.insert(100)
    large.sql(f"update raw.orders set amount = 0, at_ = {large.tick()} where id = 3")
    with no_scans(monkeypatch):
        [report] = large.look()
    assert report.built["far/copy/shown"].metadata["rows_moved"] == 2 and is_copied("shown")

    # One row leaves a view, and a new row changes all the others of the second.
    large.sql(f"update raw.orders set amount = -1, at_ = {large.tick()} where id = 4")
    large.sql(f"insert into raw.refunds values (100, 0, {large.tick()})")
    assert all(report.ok for report in large.look()) and is_copied("shown") and is_copied("ranked")
    assert used["keys"] == 1

    list(unseen_changes(large))
    large.sql("delete from mart.keyed where id = 8")
    large.insert(101)
    large.look()
    large.settle()
    assert is_copied("shown") and used["keys"] == 2
    assert {(-1, 2, 0), (7, 154, 7)} < set(large.rows("copy.shown", "far"))


@pytest.mark.parametrize("engine_type", ["duckdb"])
def test_a_view_that_is_edited_in_the_same_run_is_compared_whole(large):
    def view(amount):
        sql = f"select id, {amount} as amount, at_ from {{{{ ref('keyed') }}}}"
        return {"models/keyed.sql": keyed(), "models/shown.sql": dbt_model(sql, materialized="view")}

    large.dbt(view(1)).wire(transfer("shown", "db/mart/shown"))
    large.dbt(view(2)).insert(100)
    workspace = large.project.workspace
    assert execute(workspace, replace(sync_request(workspace.graph), quick=True)).ok
    assert {amount for _, amount, _ in large.rows("copy.shown", "far")} == {2}


@ENGINES
def test_bucket_sums_follow_each_merge_and_are_made_again_only_if_they_are_wrong(large, monkeypatch):
    made, real = [], KeptSums.make
    monkeypatch.setattr(KeptSums, "make", lambda self: (made.append(self.table), real(self)))
    large.wire(transfer("orders", STREAM, "db"))

    def moved(change):
        large.sql(change)
        rows = large.syncs().built["db/copy/orders"].metadata["rows_moved"]
        assert large.rows("copy.orders") == large.rows("raw.orders")
        return rows

    assert moved("delete from raw.orders where id = 1") == 0
    large.insert(100)
    large.look()
    for _ in unseen_changes(large):
        large.syncs()
    assert (moved("delete from raw.orders where id = 2"), len(made)) == (0, 1)
    large.sql(f"update {made[0]} set checksum = 0")
    assert (moved("delete from raw.orders where id = 3"), len(made)) == (0, 2)
    large.sql(f"delete from {made[0]._replace(name=made[0].name.replace('sums', 'inventory'))} where id = 4")
    assert moved("delete from raw.orders where id = 4") == 17
