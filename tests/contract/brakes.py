"""Makes a model's query slow on each engine, and tells from the engine's side whether it is running.

A brake makes the relation that its `pause` names, of one row whose column `one` is 1. After `apply(seconds)`,
a query that reads it takes about that long. `release()` makes later queries quick, and lets one that is
running finish.
"""

import os
from contextlib import closing

import requests

from pipelines.core.graph import Relation
from pipelines.core.naming import STATE_SCHEMA
from tests.support.servers import open_engine, postgres, rockset, spark


def unwatched_name(db):
    """A table in a state schema is no model's input. Any other would slow the look, and not the build."""
    db.engine.create_schema(schema := f"brake_{db.schema}_{STATE_SCHEMA}")
    return f"{schema}.pause"


class DuckDBBrake:
    """No other connection can see DuckDB's queries, so the slow one first reads a named pipe."""

    def __init__(self, db, folder):
        self.db, self.pipe, self.pause = db, folder / "pause.pipe", unwatched_name(db)
        os.mkfifo(self.pipe)
        self.release()

    def _define(self, rest):
        self.db.engine.execute(f"CREATE OR REPLACE VIEW {self.pause} AS SELECT 1 AS one {rest}")

    def apply(self, seconds):
        wait = f"sleep_ms({seconds * 1000} + length(content))"
        self._define(f"FROM read_text({self.db.engine.literal(str(self.pipe))}) WHERE {wait} IS NULL")

    def release(self):
        self._define("")

    def is_running(self):
        """True once for each query. A query that went on would keep the file from the next statement."""
        try:
            os.close(os.open(self.pipe, os.O_WRONLY | os.O_NONBLOCK))
        except OSError:  # it has no reader
            return False
        return True


class _SleepingView:
    """`pause` is a view that sleeps for as long as a table says."""

    sleep: str

    def __init__(self, db, folder):
        self.db, self.pause = db, unwatched_name(db)
        self.dial = db.put("dial", {"id": [1], "seconds": [0]}, key=["id"])
        view, dial = db.engine.render(Relation(*self.pause.split("."))), db.engine.render(self.dial)
        db.engine.execute(f"CREATE VIEW {view} AS SELECT id AS one FROM {dial} WHERE {self.sleep}")

    def apply(self, seconds):
        self.db.change(self.dial, {"id": [1], "seconds": [seconds]})

    def release(self):
        self.apply(0)


class PostgresBrake(_SleepingView):
    sleep = "CAST(pg_sleep(seconds) AS VARCHAR) = ''"

    def server(self):
        return self.db.table

    def is_running(self):
        asleep = (
            "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
        )
        with closing(open_engine(self.server())) as observer:
            return bool(observer.query(asleep))


class AdapterPostgresBrake(PostgresBrake):
    def server(self):
        return {**self.db.table, "type": "postgres"}


class SparkBrake:
    """The slow query sleeps in short steps, as Spark stops a task only between two rows."""

    def __init__(self, db, folder):
        self.db, self.pause = db, unwatched_name(db)
        self.release()

    def _define(self, select):
        self.db.engine.execute(f"CREATE OR REPLACE VIEW {self.pause} AS {select}")

    def apply(self, seconds):
        sleep = "java_method('java.lang.Thread', 'sleep', 100L + 0 * id)"
        steps = f"range(0, {seconds * 10}, 1, 1)"
        self._define(f"SELECT CAST(count(*) > 0 AS INT) AS one FROM {steps} WHERE {sleep} IS NOT NULL")

    def release(self):
        self._define("SELECT 1 AS one")

    def is_running(self):
        return spark.server().is_sleeping()


class TrinoBrake:
    """A table of the blackhole connector can be told to wait before it gives its row."""

    def __init__(self, db, folder):
        self.db, self.pause = db, unwatched_name(db)
        self.release()

    def _define(self, rest):
        self.db.engine.execute(f"CREATE OR REPLACE VIEW {self.pause} AS SELECT {rest}")

    def apply(self, seconds):
        table = f"blackhole.default.{self.db.schema}_{seconds}"
        one_row = "split_count = 1, pages_per_split = 1, rows_per_page = 1"
        self.db.engine.execute(
            f"CREATE TABLE {table} (zero INTEGER) WITH ({one_row}, page_processing_delay = '{seconds}s')"
        )
        self._define(f"zero + 1 AS one FROM {table}")

    def release(self):
        self._define("1 AS one")

    def is_running(self):
        busy = "state IN ('RUNNING', 'FINISHING') AND regexp_like(query, '(?i)insert into \\S+slow')"
        return bool(self.db.engine.query(f"SELECT 1 FROM system.runtime.queries WHERE {busy}"))


class RisingWaveBrake(PostgresBrake):
    def server(self):
        """The PostgreSQL database behind the stand-in."""
        return postgres.cluster().table(self.db.table["dbname"])


class BigQueryBrake(_SleepingView):
    sleep = "sleep_ms(seconds * 1000) IS NULL"  # a function of the DuckDB inside the emulator

    def is_running(self):
        url = f"{self.db.table['api_endpoint']}/bigquery/v2/projects/{self.db.table['project']}/jobs"
        reply = requests.get(url, {"stateFilter": "running", "projection": "full"}, timeout=60)
        reply.raise_for_status()
        return any("pause" in str(job["configuration"]) for job in reply.json().get("jobs", ()))


class RocksetBrake:
    """The stand-in answers one request at a time, so it holds an asynchronous query in RUNNING instead."""

    def __init__(self, db, folder):
        db.put("pause", {"one": [1]})
        self.pause = f"{db.schema}.pause"
        self.server = rockset.serving[db.table["api_server"]]

    def _running(self):
        queries = list(self.server.queries.items())
        return [id for id, query in queries if query["states"] and ".pause" in query["run"][0]]

    def apply(self, seconds):
        self.server.stalled_sql = ".pause"

    def release(self):
        self.server.stalled_sql = None
        earlier = len(self.server.store.writes)
        for id in self._running():
            self.server.queries[id]["states"] = []
            self.server.getQuery(id)
        for _, write in self.server.store.writes[earlier:]:  # a dead run cannot wait for its own write
            write.visible_at, write.fenced = 0, True

    def is_running(self):
        return bool(self._running())


BRAKES = {
    "duckdb": DuckDBBrake,
    "postgres": PostgresBrake,
    "risingwave": RisingWaveBrake,
    "bigquery": BigQueryBrake,
    "rockset": RocksetBrake,
    "dbt-postgres": AdapterPostgresBrake,
    "spark": SparkBrake,
    "trino": TrinoBrake,
}
