"""An outside program that inserts events with plain DuckDB, and times them until a query sees them."""

import random
import time
from contextlib import closing, suppress
from pathlib import Path

import duckdb

_PATIENCE_SECONDS = 300


def connect(path: Path, *, read_only: bool = False) -> duckdb.DuckDBPyConnection:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            # With no prefix, DuckDB reads the header before it has the lock, and can lose commits.
            return duckdb.connect(f"duckdb:{path}", read_only=read_only)
        except duckdb.IOException as error:
            if "lock" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def spark_query(port: int, sql: str) -> list[tuple]:
    """In a new session, as an old one would not see other sessions' writes."""
    from pyhive import hive

    with closing(hive.connect("127.0.0.1", port)) as connection:
        (cursor := connection.cursor()).execute(sql)
        return cursor.fetchall()


def file_stamp(path: Path) -> list[tuple[int, int]]:
    stamp = []
    for file in (path, path.with_name(f"{path.name}.wal")):
        with suppress(FileNotFoundError):
            stat = file.stat()
            stamp.append((stat.st_mtime_ns, stat.st_size))
    return stamp


def insert(database: duckdb.DuckDBPyConnection, stream: str) -> int:
    row = f"select max(id) + 1, 1, 'View', 1, timestamp '2024-01-01' from raw.{stream}"
    return database.execute(f"insert into raw.{stream} {row} returning id").fetchall()[0][0]


def latencies(path: Path, offsets: list[float], stream: str = "events", mart: str = "mart") -> list[float]:
    """Inserts an event at each offset from now, or as soon after as the file is free.

    Returns the seconds from each commit until the mart showed it. The mart is queried whenever the file
    has changed.
    """
    due = [time.monotonic() + offset for offset in offsets]
    committed: dict[int, float] = {}
    measured, seen = [], None
    while due or committed:
        writing = bool(due) and due[0] <= time.monotonic()
        if not writing and (not committed or file_stamp(path) == seen):
            if committed and time.monotonic() - min(committed.values()) > _PATIENCE_SECONDS:
                raise TimeoutError(f"An event never reached {mart} in {path}.")
            time.sleep(0.005)
            continue
        with connect(path, read_only=not writing) as database:
            newest = database.execute(f"select last_id from {mart}").fetchall()[0][0]
            now = time.monotonic()
            measured += [now - committed.pop(id_) for id_ in list(committed) if id_ <= newest]
            while writing and due and due[0] <= now:
                due.pop(0)
                id_ = insert(database, stream)
                committed[id_] = time.monotonic()
            if writing:
                database.execute("checkpoint")  # as closing would, but so that the stamp is final
            seen = file_stamp(path)
    return measured


def steady(rate: float, seconds: float) -> list[float]:
    return sorted(random.uniform(0, seconds) for _ in range(int(rate * seconds)))
