"""Transfers from and to each engine, and `diff` on it."""

from datetime import datetime

import pyarrow as pa
import pytest

from pipelines.core.naming import Names, written_schemas
from pipelines.core.requests import sync_request
from pipelines.diff.compare import compare
from pipelines.execution.executor import execute
from tests.contract.harness import case
from tests.support.servers import ADAPTER_TYPES, engine_types, engines_toml

KEY = "into/landing/events"
PAIRS = sorted(
    {pair for x in engine_types() for pair in ((x, "duckdb"), ("duckdb", x), (x, x))}
    - {("duckdb", "bigquery")}  # the emulator is slow, and the next pair covers it
    | {("risingwave", "bigquery"), *((x, "duckdb") for x in ADAPTER_TYPES)}
)


def events(*rows):
    """From (id, day of January or None, note)."""
    schema = pa.schema([("id", pa.int64()), ("at", pa.timestamp("us")), ("note", pa.string())])
    return pa.Table.from_pylist(
        [{"id": id, "at": day and datetime(2024, 1, day), "note": note} for id, day, note in rows], schema
    )


class Pair:
    def __init__(self, project, source, destination):
        self.project, self.source, self.destination = project, source, destination
        project.write(
            {
                "pipelines.toml": engines_toml(out=source.table, into=destination.table)
                + f'[transfers."{KEY}"]\nfrom = "out/{source.schema}/events"\nkey = "id"\ncursor = "at"\n'
            }
        )
        config, graph = project.workspace.config, project.workspace.graph
        schemas = {each: f"{destination.schema}_{each.schema}" for each in written_schemas(config, graph)}
        self.names = Names(config, graph, schemas)

    def sync(self):
        workspace = self.project.workspace
        with self.source.engine.hold(), self.destination.engine.hold():
            return execute(workspace, sync_request(workspace.graph), self.names)

    def rows_moved(self):
        report = self.sync()
        assert report.ok, report.failed
        source = self.source.read(self.names.relation(f"out/{self.source.schema}/events"))
        assert self.copy() == source.to_pylist()
        return report.built[KEY].metadata["rows_moved"]

    def copy(self):
        state = self.destination.engine.tables(self.names.state_schema("into"))
        assert not [name for name in state if "staging" in name]
        return self.destination.read(self.names.relation(KEY)).to_pylist()


@pytest.mark.parametrize(("source_type", "destination_type"), [case(x, x, y) for x, y in PAIRS])
def test_the_destination_follows_every_kind_of_change(project, open_database, source_type, destination_type):
    source = open_database(source_type)
    pair = Pair(
        project, source, source if source_type == destination_type else open_database(destination_type)
    )
    table = source.put("events", events(*((n, 10, "first") for n in range(1, 41))), key=["id"])
    assert pair.rows_moved() == 40
    assert not pair.sync().built

    new, late, tie, no_cursor = (41, 11, "new"), (42, 1, "late"), (43, 10, "tie"), (44, None, "")
    quiet_update, loud_update = (1, 10, None), (2, 12, "moved on")
    source.change(table, events(new, late, tie, no_cursor, quiet_update, loud_update), delete_where="id = 3")
    assert pair.rows_moved() == (6 if source.bulk.checksums else 43)

    wider = source.read(table).append_column("added", pa.array(range(43)))
    source.put("events", wider, key=["id"])
    assert pair.rows_moved() == 43


def test_a_bad_key_leaves_the_destination_as_it_was(project, open_database, db):
    source = open_database("duckdb")
    pair = Pair(project, source, db)
    source.put("events", events((1, 1, "a"), (2, 1, "b")))
    pair.rows_moved()
    before = pair.copy()
    for row, fault in (((1, 2, "again"), "duplicate key (id = 1)"), ((None, 2, "none"), "NULL key")):
        source.put("events", events((1, 1, "a"), (2, 1, "changed"), row))
        assert fault in pair.sync().failed[KEY]
        assert pair.copy() == before


def test_an_emptied_source_empties_the_destination(project, open_database, db):
    pair = Pair(project, db, open_database("duckdb"))
    db.put("events", events((1, 1, "a")), key=["id"])
    pair.rows_moved()
    db.put("events", events(), key=["id"])
    assert pair.sync().ok
    assert pair.copy() == []


def test_two_tables_are_compared_in_the_engine(db):
    ours = {"id": [1, 2, 3, 4], "x": [0.1 + 0.2, 1.0, 1.0, None], "tags": [["a"], ["a"], ["a"], ["a"]]}
    theirs = {"id": [1, 2, 3, 5], "x": [0.3, 1.5, 1.0, None], "tags": [["a"], ["a"], ["b"], ["a"]]}
    if db.table["type"] == "rockset":
        del ours["tags"], theirs["tags"]
        ours["x"][2] = 2.0
    rows = compare(db.engine, db.put("ours", ours, ["id"]), db.put("theirs", theirs, ["id"]), ["id"]).rows
    assert (rows.missing, rows.extra, rows.changed) == (1, 1, 2)
    assert [row["id"] for row in rows.missing_sample + rows.extra_sample] == [5, 4]
    assert (rows.changed_sample[0].actual["x"], rows.changed_sample[0].expected["x"]) == (1.0, 1.5)
