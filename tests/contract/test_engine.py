import pytest

from pipelines.core.errors import EngineError
from pipelines.core.graph import Relation
from pipelines.probes.basics import AWKWARD_TEXT
from tests.support.servers import server_module


def test_parameters_and_literals_stay_text(db):
    marker = server_module(db.table["type"]).PARAMETER.format
    sql = f"SELECT {marker('words')} AS words, {marker('n')} + 1 AS n"
    assert db.engine.query(sql, {"words": AWKWARD_TEXT, "n": 41}) == [{"words": AWKWARD_TEXT, "n": 42}]
    assert db.engine.query(f"SELECT {db.engine.literal(AWKWARD_TEXT)} AS words") == [{"words": AWKWARD_TEXT}]


def test_a_rejected_statement_is_an_engine_error_and_leaves_the_engine_usable(db):
    with pytest.raises(EngineError):
        db.engine.query("SELEC 1")
    with pytest.raises(EngineError, match=f"(?i){db.schema}|no_such_table"):
        db.engine.query(f"SELECT * FROM {db.engine.render(Relation(db.schema, 'no_such_table'))}")
    assert db.engine.query("SELECT 1 AS one") == [{"one": 1}]


def test_the_catalog_follows_tables_with_awkward_names(db):
    engine, absent = db.engine, Relation(db.schema, "absent")
    assert (engine.kinds([absent]), engine.tables(db.schema)) == ({}, {})
    assert db.schema not in engine.schemas()

    is_trino = db.table["type"] == "trino"  # it keeps no capitals in a column's name either
    rows = {"id": [1], "select": ["a"], "two words" if is_trino else "Two Words": ["b"], "größe": ["c"]}
    name = "order" if db.table["type"] in ("spark", "trino") else "Order-Items"  # they keep no capitals
    table = db.put(name, rows)
    assert db.schema in engine.schemas()
    assert engine.kinds([table, absent]) == {table: "table"}
    assert engine.tables(db.schema) == {name: "table"}
    assert rows.keys() <= engine.columns(table).keys()
    assert engine.row_count(table) == 1
    assert db.read(table).to_pydict() == rows

    engine.drop(table)
    engine.drop(table)
    assert engine.kind(table) is None


def test_a_failed_transaction_leaves_nothing(db):
    if not db.engine.capabilities.transactions:
        pytest.skip("it has no transactions")
    table = db.put("kept", {"id": [1]})
    with pytest.raises(EngineError), db.engine.transaction():
        db.engine.records.write(db.schema, {"a": "1"})
        db.engine.drop(table)
        db.engine.query("SELECT no_such_column")
    assert db.engine.tables(db.schema) == {"kept": "table"}
