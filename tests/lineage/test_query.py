import pytest

from pipelines.core.lineage import Untraceable
from pipelines.lineage.query import trace_query

TABLES = {"a": ["id", "x", "y"], "b": ["id", "z", "Items"]}


def trace(sql, dialect="duckdb"):
    return trace_query(sql, dialect, lambda table: (f"e/s/{table.name}", TABLES.get(table.name)))


def short(origins):
    return " ".join(sorted(f"{key[4:]}.{column}" for key, column in origins))


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select x + z as Total, 1 as one from s.a join d.s.b using (id)", {"Total": "a.x b.z", "one": ""}),
        ("with c as (select * from s.b) select * exclude (id) from c", {"z": "b.z", "Items": "b.Items"}),
        ("select * replace (y as x) from s.a", {"id": "a.id", "x": "a.y", "y": "a.y"}),
        ("select x as p, p + y as q from s.a", {"p": "a.x", "q": "a.x a.y"}),
        ("select s.a.x, count(*) as n from s.a group by 1;", {"x": "a.x", "n": ""}),
        ("(select x, y from s.a) union all (select z, z from s.b)", {"x": "a.x b.z", "y": "a.y b.z"}),
        (
            "select x, id from s.a union by name select id, z from s.b",
            {"x": "a.x", "id": "a.id b.id", "z": "b.z"},
        ),
        ("select x from s.a except select z from s.b", {"x": "a.x"}),
        ("select sum(x) over w as t from s.a window w as (order by y)", {"t": "a.x a.y"}),
        ("select (select max(z) + x from s.b where b.id = a.id) as m from s.a", {"m": "a.x b.z"}),
        ("select exists (select * from s.b where z = x) as e from s.a", {"e": "a.x b.z"}),
        ("select to_json(a) as j from s.a", {"j": "a.id a.x a.y"}),
        ("select l.w from s.a, lateral (select x as v, y as w) l", {"w": "a.y"}),
        ("select p, n from s.a t(i, p), range(3) r(n)", {"p": "a.x", "n": ""}),
        ("select v, x from (values (1)) t(v), s.a", {"v": "", "x": "a.x"}),
        ("select list_transform(Items, i -> i + z) as l from s.b", {"l": "b.Items b.z"}),
        (
            "with recursive r(p, q, s) as (from s.a union select q, s, p from r) select p from r",
            {"p": "a.id a.x a.y"},
        ),
        ("with c as (select * from s.unknown) select k as j from c", {"j": "unknown.k"}),
        ("select *, k + 1 as j from s.unknown", {"*": "unknown.*", "j": "unknown.k"}),
        (
            "select a.x.replace(y, '').trim() as t, (id + 1).abs() as n from s.a",
            {"t": "a.x a.y", "n": "a.id"},
        ),
        ("select x.lower() as t, util.tidy(y) as u from s.a", {"t": "a.x", "u": "a.y"}),
        ("select x, k from s.a, s.unknown", {"x": "a.x", "k": "unknown.k"}),
        ("create table s.t as select x from s.a", {"x": "a.x"}),
    ],
)
def test_a_column_comes_from_what_its_value_is_made_of(sql, expected):
    lineage = trace(sql)
    assert ({name: short(found) for name, found in lineage.origins.items()}, lineage.untraced) == (
        expected,
        {},
    )


@pytest.mark.parametrize(
    ("sql", "dialect", "expected"),
    [
        ("select i.sku, B.z.f from `p.s.b` B, unnest(items) i", "bigquery", {"sku": "b.Items", "f": "b.z"}),
        ("select array(select as struct i from b.items i) l from s.b", "bigquery", {"l": "b.Items"}),
        ("select id, v from s.a unpivot (v for k in (x, y))", "bigquery", {"id": "a.id", "v": "a.x a.y"}),
        ("select (select v.text from unnest(items) where k = 1) t from s.b", "bigquery", {"t": "b.Items"}),
        ("select sku, z from s.b, unnest(items)", "bigquery", {"sku": "b.Items", "z": "b.z"}),
        ("select (select id from unnest(items)) t, z from s.b", "bigquery", {"z": "b.z"}),
        (
            "select id, x from s.a inner union all by name select z, id from s.b",
            "bigquery",
            {"id": "a.id b.id"},
        ),
        ("select x from s.a left union all by name select z, id x from s.b", "bigquery", {"x": "a.x b.id"}),
        ('select "Items", z as Low from "s"."b"', "postgres", {"Items": "b.Items", "low": "b.z"}),
        ("select p, q from s.a, unnest(x, y) u(p, q)", "postgres", {"p": "a.x", "q": "a.y"}),
        ("select x from tumble(s.a, y, interval '1 hour')", "risingwave", {"x": "a.x"}),
        (
            "select window_end, id from hop(s.a, y, interval '1 hour', interval '2 hours') t",
            "risingwave",
            {"window_end": "a.y", "id": "a.id"},
        ),
    ],
)
def test_other_dialects(sql, dialect, expected):
    assert {name: short(found) for name, found in trace(sql, dialect).origins.items()} == expected


@pytest.mark.parametrize(
    ("sql", "untraced"),
    [
        ("select k, u.j from s.unknown u, s.other", "k"),
        ("select id, a.nothing from s.a", "nothing"),
        ("select * from s.a, s.unknown", "*"),
        ("select * exclude (k) from s.unknown", "*"),
        ("select k from read_csv('a.csv')", "k"),
        ("select x from s.a union all select * from s.unknown", "x"),
        ("select id, x + y from s.a", "*"),
    ],
)
def test_what_is_not_certain_is_not_guessed(sql, untraced):
    lineage = trace(sql)
    assert (list(lineage.untraced), untraced in lineage.origins) == ([untraced], False)


@pytest.mark.parametrize(
    "sql", ["select 'secret' from from (", "select columns('x') from s.a", "select 1; select 2"]
)
def test_a_query_that_cannot_be_read_is_refused_without_quoting_it(sql):
    with pytest.raises(Untraceable) as caught:
        trace(sql)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("dialect", ["snowflake", "oracle"])
def test_names_that_are_stored_in_upper_case_are_traced_as_the_engine_shows_them(dialect):
    sql = 'select A.X + z as Total, "Y", "Items" as "Kept", x + 1 from S.a join "S"."B" using (id)'
    lineage = trace(sql, dialect)
    origins = {name: short(found) for name, found in lineage.origins.items()}
    assert origins == {"total": "a.x b.z", "y": "a.y", "Kept": "b.Items"}
    assert (list(lineage.untraced), short(lineage.conditions)) == (["*"], "a.id b.id")


def test_conditions_are_kept_apart_from_values():
    lineage = trace("with c as (select id, y as w from s.a) select z from c join s.b using (id) where w > 0")
    assert (short(lineage.origins["z"]), short(lineage.conditions)) == ("b.z", "a.id a.y b.id")


@pytest.mark.parametrize(
    "sql",
    ["x, sum(y) t from s.a group by all", "distinct x from s.a", "x + 1 t, y from s.a order by t limit 1"],
)
def test_a_condition_that_names_no_column_counts(sql):
    assert short(trace("select " + sql).conditions) == "a.x"
