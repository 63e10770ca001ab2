from datetime import date
from decimal import Decimal
from math import nan

import pytest

from pipelines.core.errors import PipelinesError
from pipelines.googlesql import expressions
from tests.googlesql.support import OnlyDuckDB

TABLES = """WITH RECURSIVE
  t AS (SELECT 1 AS id, 'a' AS g, 10 AS v UNION ALL SELECT 2, 'a', NULL UNION ALL SELECT 3, 'B', 5),
  u AS (SELECT 1 AS id, 'x' AS w UNION ALL SELECT 4, 'y'),
  events AS (
    SELECT 1 AS id, [STRUCT('page' AS key, STRUCT('/' AS string_value, NULL AS int_value) AS value),
                     STRUCT('n', STRUCT(NULL, 7))] AS params
    UNION ALL SELECT 2, []),
  counted AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM counted WHERE n < 3)
"""
ROWS = {
    "SELECT SUM(n), SUM(x) FROM u, UNNEST(GENERATE_ARRAY(1, id)) n, UNNEST([4 / id]) x": [(11, 8.0)],
    ", early AS (SELECT n FROM late), late AS (SELECT 7 AS n) SELECT n FROM early": [(7,)],
    "SELECT (SELECT MAX(id) FROM u), COUNT(*) FROM t WHERE FALSE GROUP BY ALL": [(4, 0)],
    "SELECT (SELECT COUNT(*) FROM e.params), COUNT(*) FROM events e GROUP BY ALL ORDER BY 1": [
        (0, 1),
        (2, 1),
    ],
    # Order
    "SELECT v FROM t ORDER BY v": [(None,), (5,), (10,)],
    "SELECT v FROM t ORDER BY 1 DESC LIMIT 2 OFFSET 1": [(5,), (None,)],
    "SELECT DISTINCT g FROM t ORDER BY g": [("B",), ("a",)],
    "SELECT -id AS id FROM t ORDER BY id + 0": [(-3,), (-2,), (-1,)],
    "SELECT x FROM UNNEST([1, CAST('nan' AS FLOAT64), NULL]) x ORDER BY x": [(None,), (nan,), (1.0,)],
    # Aggregates
    "SELECT APPROX_COUNT_DISTINCT(x), APPROX_QUANTILES(x, 2), APPROX_QUANTILES(DISTINCT x, 2), "
    "APPROX_QUANTILES(x, 100)[OFFSET(90)] FROM UNNEST([NULL, 1, 1, 1, 4, 5, 6, 7, 8, 9, 10]) x": [
        (8, [1, 5, 10], [1, 6, 10], 9)
    ],
    OnlyDuckDB("SELECT DISTINCT PERCENTILE_CONT(CAST(v AS NUMERIC), 0.5) OVER () FROM t"): [
        (Decimal("7.5"),)
    ],
    "SELECT ARRAY_AGG(t ORDER BY id DESC LIMIT 1)[OFFSET(0)].* FROM t GROUP BY g ORDER BY id": [
        (2, "a", None),
        (3, "B", 5),
    ],
    "SELECT SUM(v), AVG(v), COUNTIF(v > 99), MIN(g), LOGICAL_AND(v > 5) FROM t": [(15, 7.5, 0, "B", False)],
    "SELECT COUNTIF(v > 1), SUM(v), ARRAY_AGG(v) IS NULL, STRING_AGG(g) FROM t WHERE FALSE": [
        (0, None, True, None)
    ],
    "SELECT AVG(CAST(id * id AS NUMERIC)) FROM t": [(Decimal("4.666666667"),)],
    "SELECT ARRAY_AGG(v IGNORE NULLS ORDER BY id DESC LIMIT 1) FROM t": [([5],)],
    "SELECT STRING_AGG(DISTINCT g, '|' ORDER BY g DESC), STRING_AGG(g ORDER BY id LIMIT 2) FROM t": [
        ("a|B", "a,a")
    ],
    "SELECT ARRAY_AGG(t ORDER BY id DESC LIMIT 1)[OFFSET(0)].* FROM t GROUP BY t.g ORDER BY id": [
        (2, "a", None),
        (3, "B", 5),
    ],
    "SELECT ANY_VALUE(g HAVING MAX id), MIN_BY(id, v) FROM t": [("B", 3)],
    "SELECT UPPER(g) AS g, COUNT(*) AS n FROM t GROUP BY g HAVING n > 1": [("A", 2)],
    "SELECT MOD(t.id, 2) + 1, SUM(v) FROM t GROUP BY mod(ID, 2) ORDER BY 1": [(1, None), (2, 15)],
    "SELECT g, 1 AS one, SUM(v) FROM t GROUP BY ALL ORDER BY g": [("B", 1, 5), ("a", 1, 10)],
    "SELECT g, GROUPING(g), SUM(v) FROM t GROUP BY ROLLUP(g) ORDER BY g LIMIT 2": [
        (None, 1, 15),
        ("B", 0, 5),
    ],
    "SELECT (SELECT SUM(t.id) FROM UNNEST([1, 2])) FROM t WHERE id = 3": [(6,)],
    "SELECT STDDEV(id), CORR(id, 1) FROM t": [(1.0, nan)],
    "SELECT VARIANCE(id), VAR_SAMP(v), VAR_POP(v), STDDEV_POP(v) FROM t": [(1.0, 12.5, 6.25, 2.5)],
    "SELECT COVAR_POP(id, v), COVAR_SAMP(id, v), STDDEV_SAMP(id) FROM t": [(-2.5, -5.0, 1.0)],
    "SELECT BIT_AND(v), BIT_OR(v), BIT_XOR(id), LOGICAL_OR(v > 5), MAX_BY(g, v) FROM t": [
        (0, 15, 0, True, "a")
    ],
    OnlyDuckDB("SELECT ARRAY_CONCAT_AGG([id, 0] ORDER BY id DESC LIMIT 2) FROM t"): [([3, 0, 2, 0],)],
    # Windows
    "SELECT DENSE_RANK() OVER w, PERCENT_RANK() OVER w, CUME_DIST() OVER w, NTILE(2) OVER w FROM t "
    "WINDOW w AS (ORDER BY v) ORDER BY id LIMIT 1": [(3, 1.0, 1.0, 2)],
    "SELECT LEAD(id) OVER w, FIRST_VALUE(v) OVER w, NTH_VALUE(v, 2) OVER w FROM t "
    "WINDOW w AS (ORDER BY v) ORDER BY id LIMIT 1": [(None, None, 5)],
    OnlyDuckDB("SELECT DISTINCT PERCENTILE_DISC(v, 0.5) OVER () FROM t"): [(5,)],
    "SELECT id FROM t QUALIFY ROW_NUMBER() OVER (PARTITION BY g ORDER BY v) = 1 ORDER BY id": [(2,), (3,)],
    "SELECT g, RANK() OVER (ORDER BY SUM(v) DESC) AS r FROM t GROUP BY g QUALIFY r = 1": [("a", 1)],
    "SELECT LAST_VALUE(v IGNORE NULLS) OVER w, LAG(v, 1, 0) OVER w FROM t "
    "WINDOW w AS (ORDER BY id) ORDER BY id": [
        (10, 0),
        (10, 10),
        (5, None),
    ],
    "SELECT SUM(id) OVER (PARTITION BY MOD(id, 2) ORDER BY 1 / id ROWS 1 PRECEDING) FROM t ORDER BY id": [
        (4,),
        (2,),
        (3,),
    ],
    OnlyDuckDB("SELECT DISTINCT PERCENTILE_CONT(v, 0.5) OVER (), COUNT(DISTINCT g) OVER () FROM t"): [
        (7.5, 2)
    ],
    # Joins and arrays
    "SELECT * FROM t FULL JOIN u USING (id) WHERE id > 2 ORDER BY id": [
        (3, "B", 5, None),
        (4, None, None, "y"),
    ],
    "SELECT t.id FROM t JOIN (u CROSS JOIN u AS z) ON t.id = z.id AND u.w = 'y'": [(1,)],
    "SELECT (SELECT value.int_value FROM UNNEST(params) WHERE key = 'n') FROM events ORDER BY id": [
        (7,),
        (None,),
    ],
    "SELECT id FROM events WHERE NOT EXISTS (SELECT 1 FROM UNNEST(params) p WHERE p.key = 'n')": [(2,)],
    "SELECT id, key, o FROM events e LEFT JOIN e.params WITH OFFSET o ORDER BY id, o": [
        (1, "page", 0),
        (1, "n", 1),
        (2, None, None),
    ],
    "SELECT p.value.* FROM events, UNNEST(params) p WHERE p.key = 'page'": [("/", None)],
    "SELECT xs FROM (SELECT [1] AS xs) s, s.xs": [(1,)],
    "SELECT xs FROM (SELECT [1] AS xs) s, UNNEST(s.xs)": [([1],)],
    "SELECT id FROM t WHERE (id, 'x') IN (SELECT AS STRUCT id, w FROM u)": [(1,)],
    "SELECT x FROM UNNEST([0, 2]) x WHERE x <> 0 AND 1 / x > 0": [(2,)],
    "SELECT COUNT(DISTINCT CAST(RAND() * 1e15 AS INT64)), COUNT(DISTINCT GENERATE_UUID()) FROM t": [(3, 3)],
    # The shape of results
    "SELECT * EXCEPT (g) REPLACE (v * 2 AS v) FROM t WHERE id = 1": [(1, 20)],
    "SELECT NULL AS d UNION ALL SELECT DATE '2020-01-01' UNION ALL SELECT '2020-01-02' "
    "ORDER BY d DESC LIMIT 1": [(date(2020, 1, 2),)],
    "SELECT id FROM t EXCEPT DISTINCT (SELECT id FROM u) ORDER BY id": [(2,), (3,)],
    "SELECT 1 AS a, 2 AS b UNION ALL BY NAME SELECT 3 AS b, 4 AS a ORDER BY a": [(1, 2), (4, 3)],
    "SELECT * FROM (SELECT g, v FROM t) PIVOT (SUM(v) FOR g IN ('a', 'B' AS b))": [(10, 5)],
    "SELECT * FROM t UNPIVOT (n FOR name IN (id, v)) WHERE n < 3 ORDER BY n": [
        ("a", 1, "id"),
        ("a", 2, "id"),
    ],
    "SELECT SUM(n) FROM counted": [(6,)],
}
FAILURES = {
    "SELECT id FROM t, u": "id is ambiguous",
    "SELECT id, SUM(v) FROM t": "id is neither grouped nor aggregated",
    "SELECT 1 AS a, a + 1": "Unrecognized name: a",
    "SELECT id FROM t WHERE SUM(v) > 1": "SUM is not allowed",
    "SELECT id FROM t WHERE v": "WHERE needs BOOL",
    "SELECT ARRAY_AGG(v) FROM t": "null element",
    "SELECT 1 UNION ALL SELECT 'a'": "cannot mix",
    "SELECT * FROM elsewhere": "must be qualified",
    "SELECT * FROM t TABLESAMPLE SYSTEM (1 PERCENT)": "TABLESAMPLE",
    "SELECT * FROM d.INFORMATION_SCHEMA.TABLES": "INFORMATION_SCHEMA",
    "SELECT * FROM ML.PREDICT(MODEL d.m, TABLE t)": "PREDICT",
    "SELECT id + 1 FROM t GROUP BY ROLLUP(id, id + 1)": "grouping set",
    "SELECT * FROM t |> LIMIT 1": "Pipe syntax",
    ", endless AS (SELECT 1 AS n UNION ALL SELECT n FROM endless) SELECT COUNT(*) FROM endless": "500",
}


@pytest.mark.parametrize("query", ROWS)
def test_gives_bigquerys_rows(sql, query):
    sql.check(query, ROWS[query], lambda text: sql.rows(TABLES + text))


@pytest.mark.parametrize(("query", "cause"), FAILURES.items())
def test_fails_by_name(sql, query, cause):
    with pytest.raises(PipelinesError) as failure:
        sql.rows(TABLES + query)
    assert cause in str(failure.value)


def test_columns_are_named_as_the_query_spells_them(sql):
    (row,) = sql.query(
        "SELECT ID, 1, s.Inner_, 2 AS `Two Words`, 3, id FROM (SELECT 1 id, STRUCT(1 AS inner_) s)"
    )
    assert list(row) == ["ID", "f0_", "Inner_", "Two Words", "f1_", "id_1"]


def test_long_generated_queries_run(sql):
    union = " UNION ALL ".join(f"SELECT {n} AS n" for n in range(400))
    test = " OR ".join(f"n = {n}" for n in range(0, 2400, 2))
    assert sql.rows(f"SELECT COUNT(*) FROM ({union}) WHERE {test}") == [(200,)]


def test_nested_arithmetic_grows_linearly(sql):
    def size(depth):
        with sql.script() as script:
            return len(script.select(f"SELECT {'x / (' * depth}x{')' * depth} FROM UNNEST([2.0]) x"))

    assert size(20) < 2.5 * size(10)


@pytest.mark.parametrize(
    "around",
    [
        "(SELECT AS STRUCT {}).*",
        "IF({} BETWEEN 1 AND 2, 1, 0)",
        "IF(CAST({} AS STRING) LIKE ANY ('1', '2'), 1, 0)",
        "CASE {} WHEN 1.0 THEN 1.0 WHEN 2.0 THEN 0 END",
    ],
)
def test_nested_operands_grow_linearly(sql, around):
    def size(depth):
        inner = "1 AS a, 2 AS b" if "STRUCT" in around else "1"
        for _ in range(depth):
            inner = around.format(inner)
        with sql.script() as script:
            return len(script.select(f"SELECT {inner}"))

    assert size(12) < 3 * size(6)


def test_each_part_of_a_query_is_translated_once(sql, monkeypatch):
    seen, real = [], expressions.string
    monkeypatch.setattr(expressions, "string", lambda w, value: seen.append(value) or real(w, value))
    nested = "(SELECT STRING_AGG(" * 4 + "'inner'" + ") FROM UNNEST([1]))" * 4
    fields = ", ".join(f"'field' AS f{n}" for n in range(10))
    with sql.script() as script:
        script.select(f"SELECT {nested}, ANY_VALUE(STRUCT({fields})).* FROM UNNEST([1])")
    assert (seen.count("inner"), seen.count("field")) == (1, 20)  # `.*` also needs its type beforehand


def test_dot_star_computes_its_value_once(sql):
    query = "SELECT (SELECT AS STRUCT r AS a, r AS b FROM (SELECT RAND() + x AS r)).* FROM UNNEST([1, 2]) x"
    assert [(int(a), a == b) for a, b in sql.rows(query)] == [(1, True), (2, True)]


def test_input_past_the_limits_is_refused(sql):
    with pytest.raises(PipelinesError, match="nested this deeply"):
        sql.value("1" + " + 1" * 5000)
    with pytest.raises(PipelinesError, match="the limit is"):
        sql.run(" " * 5_000_000)
