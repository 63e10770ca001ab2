import pytest

TABLES = """WITH orders AS (SELECT 1 AS id, [30, 10, 20, 10] AS items UNION ALL SELECT 2, [50, 40]),
  names AS (SELECT 10 AS x, 'ten' AS name UNION ALL SELECT 20, 'twenty' UNION ALL SELECT 30, 'thirty'),
  flat AS (SELECT id, x FROM orders, UNNEST(items) AS x)
"""
EACH = [([30, 10, 20, 10],), ([50, 40],)]
ONCE = [([30, 10, 20],), ([50, 40],)]
ROWS = {
    "SELECT ARRAY_AGG(x) FROM orders CROSS JOIN UNNEST(items) x GROUP BY id ORDER BY id": EACH,
    "SELECT ARRAY_AGG(x) FROM orders o LEFT JOIN o.items x ON x > 0 GROUP BY id ORDER BY id": EACH,
    "SELECT ARRAY_AGG(x) FROM (SELECT * FROM flat WHERE x > 0) GROUP BY id ORDER BY id": EACH,
    "SELECT ARRAY_AGG(x) FROM flat": [([30, 10, 20, 10, 50, 40],)],
    "SELECT ARRAY_AGG(DISTINCT x) FROM flat GROUP BY id ORDER BY id": ONCE,
    "SELECT STRING_AGG(DISTINCT name LIMIT 2) FROM flat LEFT JOIN names USING (x) GROUP BY id ORDER BY id": [
        ("thirty,ten",),
        (None,),
    ],
    "SELECT ARRAY(SELECT DISTINCT x FROM UNNEST(items) x) FROM orders ORDER BY id": ONCE,
    "SELECT ARRAY(SELECT x FROM UNNEST(items) x GROUP BY x) FROM orders ORDER BY id": ONCE,
    "SELECT ARRAY(SELECT DISTINCT x FROM UNNEST(items) x LIMIT 2) FROM orders WHERE id = 1": [([30, 10],)],
    "SELECT ARRAY(SELECT name FROM names JOIN UNNEST(items) i ON x = i) FROM orders WHERE id = 1": [
        (["thirty", "ten", "twenty", "ten"],)
    ],
    "SELECT ARRAY(SELECT x FROM UNNEST([1, 2, 3]) x JOIN UNNEST([3, 2, 1]) y ON x = y)": [([1, 2, 3],)],
    "SELECT ARRAY(SELECT x FROM UNNEST(items) x UNION ALL SELECT 0) FROM orders WHERE id = 2": [
        ([50, 40, 0],)
    ],
    "SELECT ARRAY_AGG(a.x + b.x) FROM flat a JOIN flat b USING (id) WHERE id = 2": [([100, 90, 90, 80],)],
    "SELECT x, ROW_NUMBER() OVER (PARTITION BY id), LAST_VALUE(x) OVER () FROM flat WHERE id = 2": [
        (50, 1, 40),
        (40, 2, 40),
    ],
    "SELECT x, COUNT(*) FROM flat GROUP BY x LIMIT 3": [(30, 1), (10, 2), (20, 1)],
    "SELECT ARRAY(SELECT x FROM UNNEST([3, 1, 3, 9]) x UNION DISTINCT SELECT 2)": [([3, 1, 9, 2],)],
    "SELECT x FROM flat": [(30,), (10,), (20,), (10,), (50,), (40,)],
    "SELECT ARRAY(SELECT x FROM (SELECT x FROM flat ORDER BY x DESC LIMIT 2))": [([50, 40],)],
    "SELECT ARRAY_AGG(name) FROM (SELECT x FROM flat ORDER BY x DESC) JOIN names USING (x)": [
        (["thirty", "twenty", "ten", "ten"],)
    ],
    "SELECT ARRAY(SELECT 9 UNION ALL SELECT id UNION ALL SELECT 5) FROM orders ORDER BY id": [
        ([9, 1, 5],),
        ([9, 2, 5],),
    ],
    "SELECT (SELECT ANY_VALUE(name) FROM UNNEST(items) i JOIN names ON x = i) FROM orders WHERE id = 1": [
        ("thirty",)
    ],
    "SELECT SUM(x) OVER (ROWS 1 PRECEDING) FROM flat JOIN names USING (x)": [(30,), (40,), (30,), (30,)],
    "SELECT id, i FROM orders LEFT JOIN UNNEST(items) i ON i IN (SELECT x FROM names WHERE x > 10)": [
        (1, 30),
        (1, 20),
        (2, None),
    ],
}


@pytest.mark.parametrize("query", ROWS)
def test_elements_keep_their_order(sql, query):
    assert sql.rows(TABLES + query) == ROWS[query]


def test_the_elements_of_a_stored_row_stay_together(db):
    db.run(f"CREATE TABLE d.orders AS {TABLES} SELECT * FROM orders")
    [(found,)] = db.rows("SELECT ARRAY_AGG(x) FROM d.orders JOIN UNNEST(items) x ON x > 0")
    assert found in ([30, 10, 20, 10, 50, 40], [50, 40, 30, 10, 20, 10])


def test_rows_are_not_numbered_unless_their_order_is_read(sql):
    with sql.script() as script:
        assert "row_number" not in script.select(TABLES + "SELECT DISTINCT id, SUM(x) FROM flat GROUP BY id")
        assert "row_number" in script.select(TABLES + "SELECT ARRAY_AGG(x) FROM flat")
