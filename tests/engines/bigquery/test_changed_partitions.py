"""A keyed transfer out of a large partitioned table reads only the partitions that have changed."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from google.cloud import bigquery

from pipelines.core import hints
from pipelines.core.graph import Relation
from pipelines.engines.bigquery import changed_partitions
from pipelines.engines.bigquery.bulk import BigQueryBulk
from pipelines.engines.bigquery.partitions import Partitions
from pipelines.state import implicit
from pipelines.tools.transfer import reading
from tests.support.servers import engines_toml

KEY, SOURCE = "dst/d/copy", Relation("d", "source")
WHOLE = "whole"


class Copied:
    """d.source has the ids 0 to 17, two in each partition."""

    def __init__(self, project, proxy, settings, value, layout, destination=None):
        self.project, self.proxy = project, proxy
        engines = engines_toml(cloud=settings, dst=destination or {"type": "duckdb"})
        project.env = "prod"
        project.write(
            {"pipelines.toml": f'{engines}\n[transfers."{KEY}"]\nfrom = "cloud/d/source"\nkey = ["id"]'}
        )
        self.engine = project.workspace.engine("cloud")
        self.engine.create_schema("d")
        kind = "INT64" if "rangePartitioning" in layout else value.partition("_")[0]
        columns = [
            bigquery.SchemaField(*each) for each in [("id", "INT64"), ("v", kind), ("label", "STRING")]
        ]
        table = bigquery.Table(self.engine.catalog.reference(SOURCE), columns).to_api_repr()
        self.engine.catalog.create(bigquery.Table.from_api_repr(table | layout))
        self.engine.execute(
            f"INSERT INTO d.source SELECT id, {value}, 'old' FROM UNNEST(GENERATE_ARRAY(0, 17)) AS id"
        )
        self.sync()

    def rows(self, engine, table):
        return self.project.sql(engine, f"SELECT * FROM d.{table} ORDER BY id")

    def sync(self, change=None):
        """Expects an equal copy. Returns the bounds by which the source's values were read, or WHOLE."""
        if change:
            self.engine.execute(change)
        self.proxy.requests.clear()
        report = self.project.sync()
        assert report.ok, report.failed
        self.moved = report.built[KEY].metadata["rows_moved"]
        queries = (job["configuration"].get("query", {}).get("query", "") for job in self.proxy.jobs())
        self.queries = [each for each in queries if "`source`" in each]
        filters = set()
        for query in self.queries:
            if "`label`" in query:
                found = re.findall(r"`v` (?:(>=|<) CAST\('(?:2024-01-)?([^']+)'|IS (NULL))", query)
                filters.add(" ".join(map("".join, found)) or ("" if "WHERE (1 = 0)" in query else WHOLE))
        assert self.rows("dst", "copy") == self.rows("cloud", "source")
        return WHOLE if WHOLE in filters else filters.pop()


@pytest.fixture(autouse=True)
def every_table_is_large(monkeypatch):
    monkeypatch.setattr(hints, "LARGE_ROWS", 0)
    monkeypatch.setattr(changed_partitions, "_SECONDS_IF_CHANGED", 0)


def by_time(unit):
    return {"timePartitioning": {"type": unit, "field": "v"}}


DAYS = "DATE_ADD(DATE '2024-01-01', INTERVAL DIV(id, 2) DAY)", by_time("DAY")


@pytest.fixture
def copied(project, proxy, settings):
    return Copied(project, proxy, settings, *DAYS)


def test_only_changed_partitions_are_read_and_only_changed_rows_move(copied):
    changes = {
        "INSERT INTO d.source VALUES (20, '2024-01-09', 'new'), (-1, '2024-01-02', 'late')": (
            ">=02 <03 >=09 <10",
            2,
        ),
        "UPDATE d.source SET label = 'edited' WHERE id = 4": (">=03 <04", 1),
        "UPDATE d.source SET v = '2024-01-05' WHERE id = 6": (">=04 <06", 1),
        "DELETE FROM d.source WHERE id IN (0, 1, 10)": (">=01 <02 >=06 <07", 0),
        "UPDATE d.source SET v = NULL WHERE id = 12": (">=07 <08 NULL", 1),
        "UPDATE d.source SET v = '1900-01-01' WHERE id = 12": ("<1960-01-01 >=2160-01-01 NULL", 1),
    }
    for change, expected in changes.items():
        assert (copied.sync(change), copied.moved) == expected, change
        assert all(" WHERE " in query for query in copied.queries)
    assert not copied.project.sync().built


def test_a_key_that_an_unchanged_partition_has_too_is_reported(copied):
    copied.engine.execute("INSERT INTO d.source VALUES (3, '2024-01-09', 'twin')")
    assert "a duplicate key (id = 3)" in copied.project.sync().failed[KEY]
    copied.sync("DELETE FROM d.source WHERE label = 'twin'")


def edit_listings(monkeypatch, edit, real=Partitions.listed):
    monkeypatch.setattr(Partitions, "listed", lambda self: edit(*real(self)))


def test_rows_in_the_streaming_buffer_are_found_by_counting(copied, proxy, monkeypatch):
    stored, _ = Partitions.of(copied.engine, SOURCE).listed()
    buffer = {"__STREAMING_UNPARTITIONED__": stored["20240101"]}
    edit_listings(monkeypatch, lambda listing, now: (stored | buffer, now))
    proxy.edit_reply(r"GET \S*/tables/source", lambda t: t.update(streamingBuffer={"estimatedRows": "1"}))
    assert copied.sync("INSERT INTO d.source VALUES (20, '2024-01-12', 'new')") == ">=12 <13"
    assert all(" WHERE " in query for query in copied.queries)
    assert copied.sync("INSERT INTO d.source VALUES (21, '2024-01-02', 'late')") == ">=02 <03 >=12 <13"
    assert copied.sync("UPDATE d.source SET label = 'edited' WHERE id = 21") == ">=02 <03 >=12 <13"
    copied.sync("DELETE FROM d.source WHERE id = 21")


def test_a_listing_that_lags_is_waited_for_or_not_believed(copied, monkeypatch):
    stale, _ = Partitions.of(copied.engine, SOURCE).listed()
    edit_listings(monkeypatch, lambda listing, now: (stale, now))
    monkeypatch.setattr(changed_partitions, "_SECONDS_IF_CHANGED", 30)
    monkeypatch.setattr(changed_partitions, "pause", lambda seconds: None)
    assert copied.sync("UPDATE d.source SET label = 'edited' WHERE id = 4") == WHOLE
    monkeypatch.setattr(changed_partitions, "pause", lambda _: edit_listings(monkeypatch, lambda *both: both))
    assert copied.sync("UPDATE d.source SET label = 'edited' WHERE id = 8") == ">=03 <04 >=05 <06"


def test_a_write_that_a_believed_listing_lacks_is_copied_with_no_further_write(copied, monkeypatch):
    copied.engine.execute("UPDATE d.source SET label = 'listed' WHERE id = 4")
    partial, _ = Partitions.of(copied.engine, SOURCE).listed()
    copied.engine.execute("UPDATE d.source SET label = 'not yet' WHERE id = 8")
    with monkeypatch.context() as patch:
        edit_listings(patch, lambda listing, now: (partial, now))
        assert copied.project.sync().built[KEY].metadata["rows_moved"] == 1
    monkeypatch.setattr(implicit.InputReader, "_clock_interval", lambda self, step: 0)
    assert copied.sync() == ">=05 <06"
    assert not copied.project.sync().built


def test_a_partition_that_expires_leaves_the_copy_though_the_metadata_stays(copied, proxy, monkeypatch):
    days = (datetime.now(UTC) - datetime(2024, 1, 1, tzinfo=UTC)).days
    table = copied.engine.catalog.get(SOURCE).to_api_repr()
    table["timePartitioning"]["expirationMs"] = str(days * 86_400_000)
    table["lastModifiedTime"] = table["creationTime"] = "1000"
    proxy.edit_reply(r"GET \S*/tables/source", lambda reply: reply.update(table))
    copied.sync()
    listing, _ = Partitions.of(copied.engine, SOURCE).listed()
    copied.engine.execute("DELETE FROM d.source WHERE v = '2024-01-01'")
    edit_listings(monkeypatch, lambda _, now: (listing, now + timedelta(days=1)))
    monkeypatch.setattr(implicit, "_today", lambda zone: "tomorrow")
    assert copied.sync() == ">=01 <02"
    assert all(" WHERE " in query for query in copied.queries)


def test_a_write_to_another_partition_during_a_run_is_neither_lost_nor_taken_for_a_delete(
    copied, monkeypatch
):
    real = BigQueryBulk.changed_ranges

    def then_write(*arguments):
        found = real(*arguments)
        copied.engine.execute("UPDATE d.source SET v = '2024-01-01' WHERE id = 17")
        return found

    copied.engine.execute("UPDATE d.source SET label = 'edited' WHERE id = 16")
    with monkeypatch.context() as patch:
        patch.setattr(BigQueryBulk, "changed_ranges", then_write)
        assert copied.project.sync().ok
    assert len(copied.rows("dst", "copy")) == 18
    assert copied.project.sync().ok
    assert copied.rows("dst", "copy") == copied.rows("cloud", "source")


def test_many_changed_buckets_are_read_within_their_partitions_into_bigquery(
    project, proxy, settings, monkeypatch
):
    monkeypatch.setattr(reading, "_MOST_BUCKETS", 1)
    hours = "TIMESTAMP_ADD(TIMESTAMP '2024-01-01', INTERVAL DIV(id, 2) HOUR)", by_time("HOUR")
    copied = Copied(project, proxy, settings, *hours, destination=settings)
    change = "DELETE FROM d.source WHERE id = 2; UPDATE d.source SET label = 'edited' WHERE id = 4"
    assert (copied.sync(change), copied.moved) == (">=01 01:00:00Z <01 03:00:00Z", 3)
    assert copied.sync("DELETE FROM d.source WHERE id = 17") == ">=01 08:00:00Z <01 09:00:00Z"


def test_ranges_of_integers_and_a_table_that_is_replaced(project, proxy, settings):
    layout = {"rangePartitioning": {"field": "v", "range": {"start": "0", "end": "16", "interval": "2"}}}
    copied = Copied(project, proxy, settings, "id", layout)
    assert copied.sync("DELETE FROM d.source WHERE id IN (0, 17)") == "<2 >=16"
    assert (
        copied.sync("CREATE OR REPLACE TABLE d.source AS SELECT id, id AS v, 'a' AS label FROM d.source")
        == WHOLE
    )
