"""Drives dbt and SQLX projects through random writes, bad rows, edits, backfills, cancels and kills.

A reader queries the tables meanwhile. `window_model.py` has the part about time windows.

The seed fixes the actions. Where a kill or a cancel lands also depends on the machine's timing.
"""

import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from pipelines.workspace import Workspace
from tests.support.checked import ORDERS, Mart, dbt_model
from tests.support.samples import column_tests
from tests.support.window_model import TOOLS, WindowModel

BATCH = "{{ source('raw', 'refunds') }}"  # one row, which the two logs append with no key and no filter
NOT_NULL = ("amount", ["not_null"])
ASSERTED = 'assertions: {nonNull: ["amount"]}'
TRANSFERS = """
[engines.far]
type = "duckdb"
[transfers."db/mart/copy"]
from = "db/raw/orders"
key = ["id"]
[transfers."far/mart/copy"]
from = "db/mart/whole"
key = ["id"]
"""
LOGS = [("db", "log"), ("db", "x_log")]
WINDOWED = [("db", name) for name in TOOLS]
TABLES = [("db", name) for name in ("whole", "keyed", "shown", "copy", "x_whole", "x_keyed")] + [
    ("far", "copy")
]


class Simulation:
    def __init__(self, project, engine, seed):
        self.random, self.mart, self.project = random.Random(seed), Mart(project, engine), project
        self.orders = {1: 10, 2: 20}  # what the source holds; None is a bad amount
        self.batch, self.is_bad_batch, self.synced_batches = 1, False, set()
        self.factors = {"dbt": 1, "sqlx": 1}
        self.counts, self.history, self.seconds = Counter(), [], 1.0
        self.mart.sql("create table raw.refunds as select 1::bigint as id, 1::bigint as amount")
        self._write_projects()
        self.windows = WindowModel(self.mart, seed)
        config = (
            (project.root / "pipelines.toml")
            .read_text()
            .replace('schema = "mart"', 'schema = "mart"\nengine = "db"')
        )
        project.write({"pipelines.toml": config + TRANSFERS})
        self.workspace, self.windows.sql = Workspace.load(project.root, "prod"), self.sql
        self.engines = {name: self.workspace.engine(name) for name in ("db", "far")}

    def _write_projects(self):
        gone = f"delete from {{{{ this }}}} where id not in (select id from {ORDERS})"
        self.mart.dbt(
            {
                "models/keyed.sql": dbt_model(
                    f"select id, amount from {ORDERS}",
                    materialized="incremental",
                    unique_key="id",
                    post_hook=gone,
                ),
                "models/shown.sql": "select id, amount from {{ ref('whole') }}",
                "models/log.sql": dbt_model(f"select id, amount from {BATCH}", materialized="incremental"),
                "models/tests.yml": column_tests(whole=NOT_NULL, keyed=NOT_NULL, log=NOT_NULL),
            }
        ).sqlx(
            refunds='config {type: "declaration", schema: "raw"}',
            copy='config {type: "declaration"}',
            copy_is_valid='config {type: "assertion"} select * from ${ref("copy")} where amount is null',
            x_log=f'config {{type: "incremental", {ASSERTED}}} select id, amount from ${{ref("refunds")}}',
            x_keyed=f'config {{type: "incremental", uniqueKey: ["id"], {ASSERTED}}} '
            'select id, amount from ${ref("orders")} '
            'post_operations { delete from ${self()} where id not in (select id from ${ref("orders")}) }',
        )
        self._write_wholes()

    def _write_wholes(self):
        """An even factor also adds a column."""

        def columns(tool):
            return f"id, amount * {self.factors[tool]} as amount" + ", 0 as more" * (
                self.factors[tool] % 2 == 0
            )

        whole = dbt_model(f"select {columns('dbt')} from {{{{ ref('keyed') }}}}", materialized="table")
        x_whole = f'config {{type: "table", {ASSERTED}}} select {columns("sqlx")} from ${{ref("orders")}}'
        for name, text in {"dbt/models/whole.sql": whole, "sqlx/definitions/x_whole.sqlx": x_whole}.items():
            if not (file := self.project.root / name).exists() or file.read_text() != text:
                self.project.write({name: text})

    # Actions

    def sql(self, statement, engine="db"):
        self.history.append(statement)
        self.engines[engine].execute(statement)

    def write_order(self, *, is_bad=False):
        id_, amount = self.random.randrange(12), None if is_bad else self.random.randrange(100)
        value = "null" if is_bad else amount
        if id_ in self.orders:
            self.sql(f"update raw.orders set amount = {value} where id = {id_}")
        else:
            self.sql(f"insert into raw.orders values ({id_}, {value})")
        self.orders[id_] = amount

    def delete_orders(self):
        part = self.random.randrange(5)
        self.sql(f"delete from raw.orders where id % 5 = {part}")
        self.orders = {id_: amount for id_, amount in self.orders.items() if id_ % 5 != part}

    def next_batch(self, *, is_bad=False):
        self.batch, self.is_bad_batch = self.batch + 1, is_bad
        self.sql(f"update raw.refunds set id = {self.batch}, amount = {'null' if is_bad else 1}")

    def write_bad_row(self):
        self.random.choice([self.write_order, self.next_batch])(is_bad=True)

    def mend(self):
        if None in self.orders.values():
            self.sql("update raw.orders set amount = 7 where amount is null")
            self.orders = {id_: 7 if amount is None else amount for id_, amount in self.orders.items()}
        if self.is_bad_batch:
            self.next_batch()

    def edit(self):
        self.factors[self.random.choice(list(self.factors))] = self.random.randint(1, 4)
        self.history.append(f"factors = {self.factors}")
        self._write_wholes()

    def write_to_a_copy(self):
        change = self.random.choice(["update mart.copy set amount = -1", "delete from mart.copy"])
        self.sql(f"{change} where id % 2 = 0", self.random.choice(["db", "far"]))

    def run(self, verb, meanwhile=None, backfill=None):
        seconds, started = self.random.uniform(0, self.seconds), time.monotonic()
        span = (backfill.start, backfill.stop) if backfill else ()
        self.history.append(f"{verb} {seconds:.3f} {span}")
        print(verb, seconds, *span, file=self._server.stdin, flush=True)
        if meanwhile:
            self.windows.note_run(is_complete=False)
            time.sleep(seconds / 2)
            meanwhile()
            self.windows.add()
        status = int(self._server.stdout.readline())
        self.windows.note_run(is_complete=status in (0, 1) and not meanwhile, backfill=backfill)
        assert status in {"kill": (0, 1, -signal.SIGKILL), "cancel": (0, 1, 3), "sync": (0, 1)}[verb], status
        self.counts[{-signal.SIGKILL: "kills", 3: "cancels", 1: "rejected syncs", 0: "syncs"}[status]] += 1
        if verb == "sync":
            self.seconds = (self.seconds + min(time.monotonic() - started, 2 * self.seconds)) / 2
        return status

    def sync(self):
        status, is_bad = self.run("sync"), self.is_bad_batch or None in self.orders.values()
        has_bad_window = self.windows.compare(self.engines["db"].query, self.workspace)
        assert status == (is_bad or has_bad_window), (
            status and (self.project.root / "problems.txt").read_text()
        )
        if not is_bad:
            self.synced_batches.add(self.batch)
            self._compare_with_the_model()

    def step(self, kill_share):
        """Changes the sources, does up to two other things, and runs in one of four ways."""
        self.write_order()
        self.next_batch()
        others = [self.delete_orders, self.write_bad_row, self.mend, self.write_to_a_copy, self.edit]
        for action in self.random.choices(others, [4, 3, 6, 3, 1], k=self.random.randrange(3)):
            action()
        for _ in range(2):
            self.windows.change()
        backfill = self.windows.some_years() if self.windows.random.random() < 0.3 else None
        way = "kill" if self.random.random() < kill_share else self.random.choice(["cancel", "busy", "quiet"])
        if way == "busy":
            self.run("sync", self.random.choice([self.write_order, self.next_batch, self.write_bad_row]))
        elif way != "quiet" or backfill:
            self.run("sync" if way == "quiet" else way, backfill=backfill)
        if way == "kill" and self.random.random() < 0.5:  # the recovery may be killed too
            self.run(way, backfill=backfill)
        self.sync()

    # What must hold

    def rows(self, engine, table):
        found = self.engines[engine].query(f"select id, amount from mart.{table} order by id")
        return [(row["id"], row["amount"]) for row in found]

    def _compare_with_the_model(self):
        tools = {"whole": "dbt", "shown": "dbt", "x_whole": "sqlx"}
        for engine, table in TABLES:
            factor = self.factors.get("dbt" if engine == "far" else tools.get(table), 1)
            expected = sorted((id_, amount * factor) for id_, amount in self.orders.items())
            assert self.rows(engine, table) == expected, (engine, table)
        for log in LOGS:
            batches = [id_ for id_, _ in self.rows(*log)]
            assert len(batches) == len(set(batches)), f"{log} has a batch twice: {batches}"
            assert self.synced_batches <= set(batches), f"{log} has lost a batch: {batches}"

    def _read_until(self, stopped, faults):
        try:
            while not stopped.wait(0.2):
                for engine, tables in (("db", [*TABLES[:-1], *LOGS, *WINDOWED]), ("far", TABLES[-1:])):
                    with self.engines[engine].session():
                        for table in tables:
                            rows = self.rows(*table)
                            assert len({id_ for id_, _ in rows}) == len(rows), (table, rows)
                            assert all(amount is not None for _, amount in rows), (table, rows)
                self.counts["reads"] += 1
        except Exception as error:
            faults.append(error)

    def _tables(self):
        schemas = ("mart", "pipelines_state")
        return [sorted(engine.tables(schema)) for engine in self.engines.values() for schema in schemas]

    @contextmanager
    def running(self):
        """Keeps the reader going. At the end nothing may be left over, and a fresh build must agree."""
        command = [sys.executable, Path(__file__).with_name("sync_server.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        stopped, faults = threading.Event(), []
        reader = threading.Thread(target=self._read_until, args=(stopped, faults))
        with subprocess.Popen(command, cwd=self.project.root, **pipes) as self._server:
            self.sync()
            tables = self._tables()
            reader.start()
            try:
                yield self
                self.mend()
                self.windows.mend()
                self.sync()
            except AssertionError as error:
                error.add_note("The last actions:\n" + "\n".join(self.history[-15:]))
                raise
            finally:
                stopped.set()
                reader.join()
            assert not faults, f"The reader met: {faults[0]!r}"
            assert self._tables() == tables
            assert not list(self.project.root.parent.rglob("claim-*"))
            for engine in self.engines:
                self.sql("drop schema mart cascade; drop schema pipelines_state cascade", engine)
            self.synced_batches.clear()
            self.windows.forget()
            self.sync()
        for engine in self.engines.values():
            engine.close()
