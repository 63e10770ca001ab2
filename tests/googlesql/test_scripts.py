from datetime import date
from decimal import Decimal

import pytest

from pipelines.core.errors import PipelinesError
from pipelines.core.graph import Relation
from pipelines.googlesql import Script
from pipelines.googlesql import script as script_module
from tests.googlesql.support import utc

STOCK = """
CREATE TABLE d.stock (Id INT64 NOT NULL, n NUMERIC, tags ARRAY<STRING>, note STRING DEFAULT 'new');
INSERT d.stock (id, n) VALUES (1, 1.5), (2, 2), (3, NULL);
"""


def stock(db):
    return db.rows("SELECT id, n FROM d.stock ORDER BY id")


def test_a_checkpoint_is_computed_once(db):
    setup = """
        CREATE TABLE d.log AS SELECT TIMESTAMP '2020-01-01 10:00:00.000001' AS at_;
        DECLARE checkpoint DEFAULT (SELECT MAX(at_) FROM `my-project.d.log`);
        INSERT INTO my-project.d.log VALUES ('2020-01-02');
    """
    assert db.rows("SELECT * FROM d.log WHERE at_ > CHECKPOINT", setup) == [(utc(2020, 1, 2),)]


@pytest.mark.parametrize(
    "value",
    [
        r"""'it\'s; \\ "$1" %s --'""",
        "0.1 + 0.2",
        "b'\\x00\\\\\\xff'",
        "NUMERIC '-0.000000001'",
        "TIMESTAMP '1800-01-01 00:00:00.5'",
        r"""['a, b', '', 'NULL', NULL, ' "\'\\[', '{']""",
        "[STRUCT(DATE '2020-01-01' AS d, ['x: y'] AS s)]",
    ],
)
def test_a_variable_keeps_its_value(sql, value):
    assert sql.rows(f"SELECT TO_JSON_STRING(v) = TO_JSON_STRING({value})", f"DECLARE v DEFAULT {value}") == [
        (True,)
    ]


def test_set_and_scopes(sql):
    setup = """\ufeff-- a comment; with a semicolon\r
        DECLARE a, b INT64 DEFAULT 1; DECLARE day DATE; DECLARE pattern STRING DEFAULT '%Y';\r
        BEGIN SET (a, b) = (SELECT AS STRUCT a + 1, a + 2); SET day = '2020-01-02'; END;
    """
    query = "SELECT a, b, FORMAT_DATE(pattern, day), DATE_ADD(day, INTERVAL a DAY) FROM (SELECT 9 AS b);"
    assert sql.rows(query, setup) == [(2, 9, "2020", date(2020, 1, 4))]
    assert sql.rows(query, setup.replace("%Y", "%m"))[0][2] == "01"


def test_a_view_outlives_its_functions_and_unused_columns(db):
    db.run(f"""{STOCK}
        CREATE TEMP FUNCTION twice(x ANY TYPE) AS (x * 2);
        CREATE TEMPORARY FUNCTION total(xs ARRAY<INT64>, id FLOAT64) RETURNS FLOAT64
          AS ((SELECT SUM(twice(x)) + id FROM UNNEST(xs) x));
        CREATE OR REPLACE VIEW d.v OPTIONS (description = "a; b")
          AS SELECT total([id, 1], 1) AS t FROM d.stock;
        ALTER TABLE d.stock DROP COLUMN note;
    """)
    assert db.engine.query("SELECT max(t) AS t FROM d.v") == [{"t": 9.0}]


def test_temporary_tables_end_with_their_script(db):
    setup = """CREATE TEMP TABLE Tmp AS SELECT 1 AS n;
        CREATE OR REPLACE TEMP TABLE tmp AS SELECT n / 2 AS n FROM tmp"""
    for _ in range(2):
        assert db.rows("SELECT n FROM _SESSION.tmp", setup) == [(0.5,)]
        with pytest.raises(PipelinesError, match="division by zero"):
            db.run(f"{setup}; SELECT n / 0 FROM tmp")


def test_insert_update_and_delete(db):
    db.run(f"""{STOCK}
        UPDATE d.stock s SET s.n = n / 7, tags = NULL WHERE id = 1;
        UPDATE d.stock SET n = o.n FROM (SELECT 3 AS id, 9 AS n) o WHERE stock.id = o.id;
        DELETE d.stock WHERE id IN (SELECT 2);
    """)
    assert db.rows("SELECT * FROM d.stock ORDER BY 1") == [
        (1, Decimal("0.214285714"), [], "new"),
        (3, 9, [], "new"),
    ]


def test_merge_takes_the_first_clause_that_applies(db):
    db.run(f"""{STOCK}
        MERGE d.stock t USING (SELECT * FROM UNNEST([STRUCT(1 AS id, 1 AS n), (2, 0), (4, 4)])) s
        ON t.id = s.id
        WHEN MATCHED AND s.n = 0 THEN DELETE
        WHEN MATCHED THEN UPDATE SET n = t.n + s.n
        WHEN NOT MATCHED THEN INSERT (id, n) VALUES (id, n)
        WHEN NOT MATCHED BY SOURCE AND n IS NULL THEN UPDATE SET n = -1
    """)
    assert stock(db) == [(1, Decimal("2.5")), (3, -1), (4, 4)]


def test_merge_can_overwrite_a_range(db):
    db.run(f"""{STOCK}
        CREATE TABLE d.fresh AS SELECT * REPLACE (id + 10 AS id) FROM d.stock WHERE id = 2;
        MERGE INTO d.stock USING d.fresh ON FALSE
        WHEN NOT MATCHED BY SOURCE AND id > 1 THEN DELETE WHEN NOT MATCHED THEN INSERT ROW
    """)
    assert stock(db) == [(1, Decimal("1.5")), (12, 2)]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (
            "MERGE d.stock USING UNNEST([1, 1]) x ON id = x WHEN MATCHED THEN UPDATE SET n = 0",
            "at most one source row",
        ),
        ("UPDATE d.stock SET n = 0 FROM UNNEST([1, 1]) x WHERE id = x", "at most one source row"),
        ("DELETE FROM d.stock", "must have a WHERE"),
        ("INSERT d.stock (id) VALUES (1.5)", "needs INT64, not FLOAT64"),
        ("INSERT d.stock (n) VALUES (1)", "(?i)not.null"),
        ("CREATE OR REPLACE TABLE d.stock AS SELECT 1 / (id - 3) AS id FROM d.stock", "division by zero"),
        ("CREATE TABLE d.stock (id INT64)", "Already exists"),
        ("CREATE TABLE d.other AS SELECT 1 AS a, 2 AS A", "Duplicate column"),
        ("ASSERT (SELECT COUNT(*) FROM d.stock) = 0 AS 'must be empty'", "must be empty"),
        ("ASSERT NULL", "Assertion failed"),
        ("BEGIN TRANSACTION; TRUNCATE TABLE d.stock; SELECT ERROR('stop'); COMMIT TRANSACTION", "stop"),
        ("BEGIN; TRUNCATE TABLE d.stock", "Add COMMIT"),
        ("TRUNCATE TABLE d.stock; IF TRUE THEN SELECT 1; END IF", 'IF TRUE.*"bigquery"'),
        ("TRUNCATE TABLE d.stock; EXECUTE IMMEDIATE 'SELECT 1'", "EXECUTE IMMEDIATE"),
        ("BEGIN TRUNCATE TABLE d.stock; EXCEPTION WHEN ERROR THEN SELECT 1; END", "EXCEPTION"),
        ("CREATE TEMP FUNCTION f() RETURNS INT64 LANGUAGE js AS 'return 1'", "JavaScript"),
        ("SET @@time_zone = 'Asia/Tokyo'", "@@time_zone"),
        ("SELEC 1", "^Syntax error.*Did you mean 'SELECT'"),
        ("SELECT * FROM d.absent", "^Table d.absent does not exist on engine"),
        ("SELECT * FROM nowhere.absent", "^Table nowhere.absent does not exist on engine"),
        ("SET missing = 1", "Undeclared variable"),
    ],
)
def test_a_failure_changes_nothing(db, statement, message):
    db.run(STOCK)
    with pytest.raises(PipelinesError, match=message):
        db.run(statement)
    assert stock(db) == [(1, Decimal("1.5")), (2, 2), (3, None)]


def test_commit_leaves_the_callers_transaction_open(db):
    db.run(STOCK)
    with pytest.raises(KeyError), db.engine.transaction():
        db.run("BEGIN TRANSACTION; DELETE d.stock WHERE TRUE; COMMIT TRANSACTION")
        assert stock(db) == []
        raise KeyError
    assert len(stock(db)) == 3


def test_ordinary_ddl(db):
    db.run("""
        CREATE SCHEMA IF NOT EXISTS d OPTIONS (location = 'EU');
        CREATE TABLE IF NOT EXISTS d.a (
          id INT64 OPTIONS (description = 'x, y'), price NUMERIC(5, 1), day DATE,
          PRIMARY KEY (id) NOT ENFORCED
        ) PARTITION BY DATE_TRUNC(day, MONTH) CLUSTER BY id, price OPTIONS (labels = [('a', 'b')])
        AS SELECT 1, 1.25, '2020-01-01';
        CREATE TABLE IF NOT EXISTS d.a (other INT64);
        ALTER TABLE d.a ADD COLUMN IF NOT EXISTS ID INT64, ADD COLUMN tags ARRAY<INT64>,
          DROP COLUMN IF EXISTS gone;
        ALTER TABLE d.a RENAME COLUMN DAY TO Sold;
        ALTER TABLE d.a ALTER COLUMN id SET DATA TYPE FLOAT64;
        ALTER TABLE d.a ALTER COLUMN id SET OPTIONS (description = 'x');
        ALTER TABLE d.a SET OPTIONS (description = 'x');
        ALTER TABLE IF EXISTS d.gone DROP COLUMN id;
        ALTER TABLE d.a RENAME TO b;
        CREATE TABLE d.c COPY d.b; CREATE TABLE d.e LIKE d.b;
        CREATE VIEW d.v (n) AS SELECT COUNT(*) FROM d.e;
        CREATE OR REPLACE TABLE d.e AS SELECT * FROM d.c UNION ALL SELECT * FROM d.b;
        DROP TABLE d.b; DROP VIEW IF EXISTS d.gone;
    """)
    assert db.query("SELECT * FROM d.c, d.v") == [
        {"id": 1.0, "price": Decimal("1.3"), "Sold": date(2020, 1, 1), "tags": [], "n": 2}
    ]
    assert db.engine.tables("d") == {"c": "table", "e": "table", "v": "view"}


def test_a_wildcard_sees_new_shards(db):
    query = "SELECT _TABLE_SUFFIX, * FROM `p.d.events_*` WHERE _table_suffix > '1' ORDER BY 1"
    db.run("CREATE TABLE d.events_1 AS SELECT 1 AS n; CREATE TABLE d.events_2 AS SELECT 2 AS n")
    assert db.rows(query) == [("2", 2)]
    assert db.rows(query, "CREATE TABLE d.events_3 AS SELECT 3 AS n") == [("2", 2), ("3", 3)]


def test_only_a_change_of_types_translates_again(db, monkeypatch):
    translated, translate = [], script_module.translate_statement
    monkeypatch.setattr(
        script_module,
        "translate_statement",
        lambda sql, *a, **k: translated.append(sql) or translate(sql, *a, **k),
    )
    query = "SELECT n / 3 + extra FROM d.cached"
    db.run("CREATE TABLE d.cached AS SELECT 1 AS n")
    assert [db.rows(query, f"DECLARE extra DEFAULT {n}") for n in (1, 2)] == [[(1 / 3 + 1,)], [(1 / 3 + 2,)]]
    assert translated.count(query) == 1
    db.run("CREATE OR REPLACE TABLE d.cached AS SELECT NUMERIC '1' AS n")
    assert db.rows(query, "DECLARE extra DEFAULT 1") == [(Decimal("1.333333333"),)]


def test_the_same_text_follows_each_scripts_own_names(db):
    db.run("CREATE TABLE d.one AS SELECT 1 AS n; CREATE TABLE d.two AS SELECT 2 AS n")
    for name, n in (("one", 1), ("two", 2)):
        with Script(
            db.engine, db.translator, Relation, lambda table, name=name: Relation("d", name)
        ) as script:
            assert script.query("SELECT t.n FROM p.x.t") == [{"n": n}]


def test_a_kept_translation_is_not_used_once_its_table_has_gone(db):
    db.run("CREATE TABLE d.day_1 AS SELECT 1 AS x; CREATE TABLE d.day_2 AS SELECT 2 AS x")
    every_day = "SELECT x FROM `d.day_*` ORDER BY x"
    assert db.rows(every_day) == [(1,), (2,)]
    for _ in range(2):
        db.run("DROP TABLE IF EXISTS d.day_2")
        assert db.rows(every_day) == [(1,)]


def test_a_wildcard_has_the_last_shards_columns(db):
    db.run("""
        CREATE TABLE d.e_1 AS SELECT 'old' AS gone, 1 AS id, 'one' AS code;
        CREATE TABLE d.e_2 AS SELECT 2 AS ID, 2 AS code, 'web' AS channel, [1] AS tags""")
    assert db.rows("SELECT * EXCEPT (code), ARRAY_LENGTH(tags) FROM d.e_* ORDER BY id") == [
        (1, None, [], 0),
        (2, "web", [1], 1),
    ]
    assert db.rows("SELECT code FROM `d.e_*` WHERE _TABLE_SUFFIX > '1'") == [(2,)]
    with pytest.raises(PipelinesError, match="code, which is STRING in e_1 and INT64 in the last"):
        db.rows("SELECT code FROM `d.e_*`")
    with pytest.raises(PipelinesError, match="Unrecognized name: gone"):
        db.rows("SELECT gone FROM `d.e_*`")


def test_a_wildcard_matches_nested_fields_by_name(db):
    if not db.duckdb:
        pytest.skip("PostgreSQL stores no structs")
    db.run("""
        CREATE TABLE d.e_1 AS SELECT [STRUCT(1 AS b, STRUCT(2 AS y) AS s), STRUCT(3, NULL)] AS items;
        CREATE TABLE d.e_2 AS SELECT [STRUCT(STRUCT(4 AS x, 5 AS y) AS s, 6 AS a, 7 AS b)] AS items""")
    assert db.rows("SELECT i.* FROM `d.e_*`, UNNEST(items) i ORDER BY b") == [
        ({"x": None, "y": 2}, None, 1),
        (None, None, 3),
        ({"x": 4, "y": 5}, 6, 7),
    ]


@pytest.mark.parametrize("body", ["IF(x > 0, x + 1, -x)", "(SELECT MAX(y) FROM UNNEST([x, x + 1]) y)"])
def test_nested_calls_of_a_function_grow_linearly(sql, body):
    setup = f"CREATE TEMP FUNCTION f(x INT64) AS ({body})"

    def query(depth):
        return f"SELECT {'f(' * depth}n{')' * depth} FROM UNNEST([1, 2]) n"

    with sql.script() as script:
        script.run(setup)
        assert len(script.select(query(24))) < 2.5 * len(script.select(query(12)))
    assert sql.rows(query(8), setup) == [(9,), (10,)]


def test_a_random_argument_is_computed_once_for_each_row(sql):
    setup = "CREATE TEMP FUNCTION same(x FLOAT64) AS (IF(x = x, x, NULL))"
    assert sql.rows("SELECT COUNT(DISTINCT same(RAND())) FROM UNNEST([1, 2, 3])", setup) == [(3,)]


def test_a_computed_pattern_follows_its_variable(sql):
    query = "SELECT rounded(1.2345, places)"
    for places, expected in ((1, "1.2"), (2, "1.23")):
        setup = f"""DECLARE places DEFAULT {places};
            CREATE TEMP FUNCTION rounded(x FLOAT64, n INT64)
            AS (FORMAT('%.' || CAST(n AS STRING) || 'f', x))"""
        assert sql.rows(query, setup) == [(expected,)]


def test_each_wildcard_has_its_own_suffix(db):
    db.run(
        "CREATE TABLE d.a_1 AS SELECT 1 AS v; CREATE TABLE d.b_1 LIKE d.a_1; CREATE TABLE d.b_2 COPY d.a_1"
    )
    db.run("MERGE d.b_1 USING `d.a_*` s ON s._TABLE_SUFFIX = '' WHEN NOT MATCHED THEN INSERT VALUES (7)")
    joined = "FROM `d.a_*` a JOIN `d.b_*` b"
    assert db.rows(f"SELECT a._TABLE_SUFFIX, b._TABLE_SUFFIX {joined} USING (v)") == [("1", "2")]
    assert db.rows(f"SELECT _TABLE_SUFFIX, b.v {joined} USING (_TABLE_SUFFIX)") == [("1", 7)]


def test_procedures_decorators_and_element_updates_are_refused_by_name(db):
    db.run("CREATE TABLE d.t AS SELECT [1] AS a")
    for statement, construct in {
        "CREATE PROCEDURE d.p() BEGIN SELECT 1; END": "CREATE PROCEDURE",
        "SELECT * FROM `d.t$20200101`": "decorator",
        "UPDATE d.t SET a[0] = 2 WHERE TRUE": "array's element",
    }.items():
        with pytest.raises(PipelinesError, match=f"{construct}.* is not supported"):
            db.run(statement)
