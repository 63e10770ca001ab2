"""State with no transactions, UPDATE or DELETE, on a real PostgreSQL."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from pipelines.core.errors import EngineError
from pipelines.engines.adapter import records
from pipelines.state.records import read_if_permitted


@pytest.fixture
def db(open_database):
    return open_database("dbt-postgres")


def statements_of(engine, monkeypatch):
    sent, connections = [], engine.client.adapter.connections
    add_query = connections.add_query
    monkeypatch.setattr(
        connections, "add_query", lambda sql, *a, **k: sent.append(sql) or add_query(sql, *a, **k)
    )
    return sent


def test_concurrent_writers_lose_nothing_and_the_tables_stay_few(db, monkeypatch):
    monkeypatch.setattr(records, "DROP_AFTER_SECONDS", 0)
    sent = statements_of(db.engine, monkeypatch)

    def write(name):
        with db.second_client() as engine:
            for count in range(15):
                engine.records.write(
                    db.schema, {name: str(count), f"{name}{count}": "x", f"{name}{count - 1}": None}
                )
                assert engine.records.read(db.schema, [name]) == {name: str(count)}

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, "abc"))
    for count in range(5):
        db.engine.records.write(db.schema, {"d": str(count)})
    assert db.engine.records.read(db.schema) == {
        **dict.fromkeys("abc", "14"), **dict.fromkeys(["a14", "b14", "c14"], "x"), "d": "4"
    }  # fmt: skip
    assert len(db.engine.tables(db.schema)) <= 4
    assert {sql.split()[0].lower() for sql in sent} == {"begin", "commit", "select", "create", "drop"}


def test_a_later_write_wins_although_its_clock_is_behind(db, monkeypatch):
    with db.second_client() as ahead, monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda real=time.time_ns: real() + 10**13)
        ahead.records.write(db.schema, {"a": "first"})
    db.engine.records.write(db.schema, {"a": "second"})
    with db.second_client() as reader:
        assert reader.records.read(db.schema) == {"a": "second"}


def test_large_state_is_split_and_an_unchanged_one_is_not_queried(db, monkeypatch):
    bodies = {f"asset:{n}": uuid.uuid4().hex for n in range(2500)}
    db.engine.records.write(db.schema, bodies)
    db.engine.execute(
        f"CREATE TABLE {db.schema}.records_{1:016}_0000abcd AS SELECT 0 AS part, 'eJyr' AS body"
    )
    with db.second_client() as reader:
        assert reader.records.read(db.schema) == bodies  # a table that is half written does not count
        reader.records.write(db.schema, {"asset:0": None})  # and is dropped once it is old
        sent = statements_of(reader, monkeypatch)
        assert len(reader.records.read(db.schema)) == 2499
    assert sent and not [sql for sql in sent if "records_" in sql]


def test_what_was_dropped_with_its_schema_does_not_come_back(db):
    for count in range(4):
        db.engine.records.write(db.schema, {f"old{count}": "x"})
    with db.second_client() as other:
        other.drop_schema(db.schema)
        db.engine.records.write(db.schema, {"new": "x"})
        assert other.records.read(db.schema) == {"new": "x"}


def refusing(message):
    return Mock(**{"records.read.side_effect": EngineError(message)})


@pytest.mark.parametrize(
    "message",
    [
        "[INSUFFICIENT_PERMISSIONS] Insufficient privileges:\nUser does not have USE SCHEMA on Schema 'a.b'.",
        "003001 (42501): SQL access control error:\nInsufficient privileges to operate on table 'T'",
        "002003 (42S02): SQL compilation error:\nObject 'A.B.T' does not exist or not authorized.",
        "The SELECT permission was denied on the object 't', database 'a', schema 'b'.",
    ],
)
def test_state_that_is_closed_to_the_login_is_known_by_each_warehouses_words(message):
    assert read_if_permitted(refusing(message), "state", None) is None


def test_a_misspelt_database_is_not_taken_for_someone_elses_state():
    with pytest.raises(EngineError):
        read_if_permitted(refusing("Database 'A' does not exist or not authorized."), "state", None)
