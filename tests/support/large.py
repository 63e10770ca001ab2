"""Streams, incrementals and transfers that count as large, driven as a sensor drives them."""

from pipelines.core import hints
from pipelines.execution.executor import Execution
from pipelines.sensors import pacing
from pipelines.sensors.watch import StreamWatch
from pipelines.workspace import Workspace
from tests.support.checked import ORDERS, Mart, dbt_model
from tests.support.servers import engines_toml

STREAM = "db/raw/orders"
COLUMNS = "id, amount, at_"


def changed_rows(this):
    return f"except select {COLUMNS} from {this}"


def keyed(unique_key="id", **config):
    sql = (
        f"select {COLUMNS} from {ORDERS} {{% if is_incremental() %}}{changed_rows('{{ this }}')}{{% endif %}}"
    )
    return dbt_model(sql, materialized="incremental", unique_key=unique_key, **config)


def transfer(name, source, engine="far"):
    return f'[transfers."{engine}/copy/{name}"]\nfrom = "{source}"\nkey = ["id"]\ncursor = "at_"\n'


class Large(Mart):
    """`monkeypatch` lowers the size from which a table is large, and decides when exact looks are due."""

    def __init__(self, project, engine, monkeypatch, rows=20, least_rows=0):
        super().__init__(project, engine)
        self._patch, self.watches = monkeypatch.setattr, {}
        self._patch(hints, "LARGE_ROWS", least_rows)
        self.sql("drop table raw.orders; create table raw.orders (id bigint, amount bigint, at_ bigint)")
        self.sql(f"insert into raw.orders select n, n, n from generate_series(1, {rows}) as numbers (n)")
        if engine["type"] == "postgres":
            self.sql("create index on raw.orders (at_); analyze raw.orders")
        self.clock = rows

    def wire(self, more):
        projects = "".join(
            f'[projects.{name}]\npath = "{name}"\nschema = "mart"\nengine = "db"\n'
            for name in sorted(self.tools)
        )
        engines = engines_toml(db=self.engine, far={"type": "duckdb"})
        self.project.write(
            {"pipelines.toml": f'{engines}{projects}[streams."{STREAM}"]\ncursor = "at_"\n{more}'}
        )
        self.syncs()
        self.restart_watching()
        self.settle()
        return self

    def restart_watching(self):
        """The watches have a workspace of their own, as they are in another process than the runs."""
        self.close()
        workspace = Workspace.load(self.project.root, self.project.env)
        self.watches = {key: StreamWatch(workspace, key) for key in workspace.config.streams}

    def close(self):
        for watch in self.watches.values():
            watch.workspace.close()

    def tick(self):
        self.clock += 1
        return self.clock

    def insert(self, id_, amount=0):
        self.sql(f"insert into raw.orders values ({id_}, {amount}, {self.tick()})")

    def look(self, *, exact=False, busy=False):
        """Runs what each stream calls for, and returns the reports. If `busy`, another run has every step."""
        for share in ("_SHARE", "_SHARE_WHILE_SILENT"):
            self._patch(pacing, share, 1e9 if exact else 1e-9)
        decisions = (w.decide(lambda names, steps: steps if busy else ()) for w in self.watches.values())
        return [
            Execution(self.project.workspace, each.request, forecast=each.forecast).run()
            for each in decisions
            if each.request
        ]

    def settle(self):
        """Lets the exact looks come until nothing runs, and returns the keys of what they built."""
        built, quiet = [], 0
        for _ in range(8):
            reports = self.look(exact=True)
            assert all(report.ok for report in reports), [report.failed for report in reports]
            built += [key for report in reports for key in report.built]
            if (quiet := 0 if reports else quiet + 1) == 2:
                return built
        raise AssertionError(f"It never settles: {built}")

    def rows(self, table, engine="db"):
        return [
            tuple(row.values())
            for row in self.project.sql(engine, f"select {COLUMNS} from {table} order by id")
        ]
