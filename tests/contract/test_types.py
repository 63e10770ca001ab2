"""Every value survives, or its column is refused by name."""

import pytest

from pipelines.core.errors import EngineError
from pipelines.probes.samples import EVERYWHERE, IN_PLAIN_SQL, SOMEWHERE, expect_same, table_of


def test_common_types_survive(db):
    sent = table_of(EVERYWHERE if db.engine.capabilities.takes_transfers else IN_PLAIN_SQL)
    expect_same(db.read(db.put("samples", sent)), sent)


def test_other_types_survive_or_are_refused_by_name(db):
    refused = []
    for name, values in SOMEWHERE.items():
        sent = table_of({name: values})
        try:
            got = db.read(db.put(name, sent))
        except EngineError as error:
            assert f"Column '{name}' cannot be transferred" in str(error)
            refused.append(name)
        else:
            expect_same(got, sent)
    expected = {"duckdb": [], "postgres": ["nul_character", "nanoseconds", "record"]}
    assert refused == expected.get(db.table["type"], refused)


def test_the_hash_tells_apart_rows_that_differ(db):
    if not db.bulk.checksums:
        pytest.skip("it cannot hash rows")
    a, b = ["x", "y", "", None, "x", "xy", "x,", "x", "NULL"], ["y", "x", None, "", "x", "", "y", ",y", ""]
    table = db.put("pairs", {"id": range(len(a)), "a": a, "b": b})
    row_hash = db.bulk.hash([field for field in db.bulk.schema(table) if field.name != "id"])
    hashes = {row["h"] for row in db.engine.query(f"SELECT {row_hash} AS h FROM {db.engine.render(table)}")}
    assert len(hashes) == len(a)
    assert all(0 <= value < 2**44 for value in hashes)
