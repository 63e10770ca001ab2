"""A merge into a partitioned table names the partitions that it touches, and so do its checks."""

import re

import pytest
from google.cloud import bigquery

from pipelines.core.graph import Relation
from pipelines.engines.bigquery.bulk import BigQueryBulk
from pipelines.engines.bigquery.partitions import Partitions
from tests.support.servers import engines_toml

KEY = "cloud/d/copy"
SOURCE = """
CREATE TABLE source AS SELECT range AS id, DATE '2024-01-01' + CAST(range AS INT) AS day, 'old' AS label
FROM range(9)
"""


@pytest.fixture
def copied(project, settings):
    engines = engines_toml(local={"type": "duckdb"}, cloud=settings)
    project.env = "prod"
    project.write(
        {"pipelines.toml": f'{engines}\n[transfers."{KEY}"]\nfrom = "local/main/source"\nkey = ["id"]'}
    )
    project.sql("local", SOURCE)
    project.workspace.engine("cloud").create_schema("d")
    project.sql("cloud", "CREATE TABLE d.copy (id INT64, day DATE, label STRING) PARTITION BY day")
    assert project.sync().ok
    return project


def is_equal(project):
    query = "SELECT * FROM {} ORDER BY id"
    return project.sql("cloud", query.format("d.copy")) == project.sql("local", query.format("source"))


def scans(proxy):
    """For each statement that reads the copy's rows whole: the days that it names, with None for NULL."""
    scripts = (job["configuration"].get("query", {}).get("query", "") for job in proxy.jobs())
    statements = [each for script in scripts for each in script.split(";\n")]
    return [
        {int(day) for day in re.findall(r">= DATE '2024-01-(\d+)'", each)}
        | ({None} if "`day` IS NULL)" in each else set())
        for each in statements
        if "`copy`" in each and "`label`" in each
    ]


def test_only_touched_partitions_are_scanned(copied, proxy):
    changes = {
        "INSERT INTO source VALUES (20, '2024-01-20', 'new')": {20},
        "UPDATE source SET day = '2024-01-05' WHERE id = 1; DELETE FROM source WHERE id = 7": {2, 5, 8},
        "UPDATE source SET day = NULL WHERE id = 2": {3, None},
        "UPDATE source SET day = '1900-01-01' WHERE id = 3": set(),  # it has no partition of its own
    }
    for change, days in changes.items():
        copied.sql("local", change)
        proxy.requests.clear()
        assert list(copied.sync().built) == [KEY]
        assert scans(proxy) == [days] * 3, change
        assert is_equal(copied) and not copied.sync().built


@pytest.mark.parametrize(("victim", "is_listed"), [(0, True), (1, True), (0, False)])
def test_a_write_just_before_the_merge_is_undone_in_any_partition(copied, monkeypatch, victim, is_listed):
    merge = BigQueryBulk.merge

    def after_a_stray_write(bulk, *arguments):
        bulk.engine.execute(f"UPDATE d.copy SET label = 'stray' WHERE id = {victim}")
        merge(bulk, *arguments)

    copied.sql("local", "INSERT INTO source VALUES (20, '2024-01-02', 'new')")
    with monkeypatch.context() as patch:
        patch.setattr(BigQueryBulk, "merge", after_a_stray_write)
        if not is_listed:
            patch.setattr(Partitions, "_listing", lambda self: None)
        assert copied.sync().ok and not is_equal(copied)
    assert list(copied.sync().built) == [KEY] and is_equal(copied)


@pytest.mark.parametrize(
    ("kind", "unit", "values", "ids"),
    [
        ("TIMESTAMP", "HOUR", "'2024-12-31 23:00:00', '2024-12-31 23:59:59.9', '2025-01-01'", "2024123123"),
        ("DATETIME", "MONTH", "'2024-02-01', '2024-02-29 23:59:59', '2024-03-01'", "202402"),
        ("DATE", "YEAR", "'2023-01-01', '2023-12-31', '2024-01-01'", "2023"),
        ("INT64", None, "-15, -6, -5", "-15"),
    ],
)
def test_a_filter_selects_its_partition_whole(engine, kind, unit, values, ids):
    first, *others = (f"CAST({value} AS {kind})" for value in values.split(", "))
    table = bigquery.Table(engine.catalog.reference(Relation("d", "p")), [bigquery.SchemaField("v", kind)])
    if unit:
        table.time_partitioning = bigquery.TimePartitioning(unit, "v")
    else:
        table.range_partitioning = bigquery.RangePartitioning(bigquery.PartitionRange(-25, 100, 10), "v")
    engine.catalog.create(table)
    engine.execute(f"CREATE TABLE d.s AS SELECT {others[0]} AS v")
    engine.execute(f"INSERT INTO d.p VALUES ({first}), ({others[0]}), ({others[1]})")
    partitions = Partitions.of(engine, Relation("d", "p"))
    assert partitions.touched(Relation("d", "s"), Relation("d", "s"), ["v"], None) == {ids}
    where = partitions.condition([ids], "t")
    assert engine.query(
        f"SELECT COUNT(*) AS n, MAX(v) < {others[1]} AS ends FROM d.p AS t WHERE {where}"
    ) == [{"n": 2, "ends": True}]
