import pytest

from pipelines.core.graph import Graph, Node, Refresh
from pipelines.core.naming import Names, SchemaId
from pipelines.sql.renaming import with_physical_names
from tests.support.samples import DUCKDB

NODES = [
    Node("db/mart/orders", "table", Refresh.STORED, "orders.sql"),
    Node("db/main/people", "table", Refresh.STORED, "people.sql"),
    Node("db/mart/events", "source", Refresh.EXTERNAL, "sources.yml"),
]


@pytest.mark.parametrize(
    "sql",
    [
        'from <mart.orders> join <MART."orders"> b using (id), <db.mart.orders> c',
        "select <mart.orders>.id from <mart.orders>, mart.events, mart.other",
        "insert into <mart.orders> select 'mart.orders' from <people> -- mart.orders",
        "select mart.orders, people from <mart.orders> as mart where 1 is distinct from people",
        "select extract(year from people) from (from <people>) a, <people> b order by 1, people",
        "with people as (from <main.people>) from people",
        "create temp table people as select 1; from people",
        "drop table if exists <people>; update <mart.orders> set id = 1, people = 2",
    ],
)
def test_only_the_graphs_tables_get_the_branchs_names(project, sql):
    workspace = project.write({"pipelines.toml": DUCKDB}).workspace
    schemas = {SchemaId("db", "mart"): "mart_b", SchemaId("db", "main"): "main_b"}
    names = Names(workspace.config, Graph({node.key: node for node in NODES}, {}, {}), schemas)
    pieces = sql.replace(">", "<").split("<")
    renamed = ['"mart_b"."orders"' if "orders" in name else '"main_b"."people"' for name in pieces[1::2]]
    expected = "".join(text + name for text, name in zip(pieces[::2], [*renamed, ""], strict=True))
    assert with_physical_names("".join(pieces), workspace.engine("db"), names) == expected
