import pytest

from pipelines.sql.row_views import Origin, origin_of


@pytest.mark.parametrize(
    ("sql", "origin"),
    [
        ("CREATE VIEW s.v AS SELECT * EXCLUDE (a) FROM db.s.t;", Origin("s", "t", ["id"])),
        ("SELECT x.no AS id, a + 1 AS b FROM t AS x WHERE a > 0", Origin("", "t", ["no"], is_filtered=True)),
        (
            "WITH t AS (SELECT no AS id FROM t) SELECT q.* FROM (SELECT id FROM t) AS q",
            Origin("", "t", ["no"]),
        ),
    ],
)
def test_a_key_is_followed_to_its_table(sql, origin):
    assert origin_of(sql, "duckdb", ["id"]) == origin


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id + 1 AS id FROM t",
        "SELECT s.id FROM t",
        "SELECT * REPLACE (no AS id) FROM t",
        "SELECT * RENAME (no AS id, id AS no) FROM t",
        "SELECT *, no AS id FROM t",
        "SELECT id FROM t AS x (no, id)",
        "CREATE VIEW v (no, id) AS SELECT id, no FROM t",
        "WITH x (no, id) AS (SELECT id, no FROM t) SELECT id FROM x",
        "SELECT id, rank() OVER (ORDER BY a) FROM t",
        "SELECT id, (SELECT max(a) FROM t) FROM t",
        "SELECT id FROM t WHERE a IN (SELECT b FROM t)",
        "SELECT id FROM t GROUP BY id",
        "SELECT DISTINCT ON (a) id FROM t",
        "SELECT id FROM t ORDER BY a LIMIT 5",
        "SELECT id FROM t USING SAMPLE 5",
        "SELECT id FROM t JOIN t AS u USING (id)",
        "SELECT id FROM t, u",
        "SELECT id FROM t UNION ALL SELECT no FROM t",
        "SELECT id FROM read_csv('t')",
        "WITH x AS (SELECT id FROM t QUALIFY row_number() OVER () = 1) SELECT id FROM x",
        "SELECT id FROM (",
    ],
)
def test_a_view_that_does_more_is_not_followed(sql):
    assert origin_of(sql, "duckdb", ["id"]) is None
