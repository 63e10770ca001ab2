import pytest

from pipelines.core.errors import UsageError
from pipelines.core.naming import Names, SchemaId
from pipelines.sql.guard import Guard
from pipelines.tools.dataform.resolver import Resolver
from tests.tools.dataform.team import EVENTS, everywhere, on


def resolver_on_a_branch(team):
    team.define(events=EVENTS, t='config { type: "table" } SELECT 1')
    workspace = team.workspace
    actions = workspace.project("df").actions
    names = Names(workspace.config, workspace.graph, {SchemaId("w", "out"): "mine_out"})
    return Resolver(actions, names), actions.by_key["w/out/t"]


@everywhere
def test_a_branch_builds_beside_production_and_cannot_write_to_it(team, monkeypatch):
    def define(amount, after):
        team.define(
            t=f'config {{ type: "table" }} SELECT {amount} AS n FROM ${{ref("events")}} '
            f"post_operations {{ {after} }}",
            v='config { type: "view" } SELECT n, "out.t" AS text FROM ${ref("t")}',
        )

    team.events((1, 1, 10))
    define("amount", "")
    team.builds()
    team.env = None
    monkeypatch.setenv("PIPELINES_BRANCH", "mine")
    define("amount + 1", "UPDATE out.t SET n = n * 2 WHERE TRUE")
    team.builds()
    assert (team.rows("mine_out.v"), team.rows("v")) == ([(22, "out.t")], [(10, "out.t")])
    define("0", 'DELETE FROM ${ref("events")} WHERE TRUE')
    assert "df/definitions/t.sqlx: Refused on a branch" in team.failure("t")
    assert (team.rows("raw.events", "id"), team.rows("mine_out.t")) == ([(1,)], [(22,)])


@on("postgres")
def test_an_operation_cannot_write_through_a_rule(team, monkeypatch):
    team.events((1, 1, 10))
    team.define(t='config { type: "table" } SELECT 1 AS id', op='DELETE FROM ${ref("t")} WHERE TRUE')
    team.env = None
    monkeypatch.setenv("PIPELINES_BRANCH", "mine")
    assert team.build("w/out/t").ok
    team.sql("w", "CREATE RULE drain AS ON DELETE TO mine_out.t DO ALSO DELETE FROM raw.events")
    assert "would write to raw.events" in team.failure("op")
    assert team.rows("raw.events", "id") == [(1,)]


WRITES = [
    "INSERT {} SELECT 1",
    "insert into {} (a) values (1)",
    "/* ; */ UPDATE {} SET a = 1 WHERE TRUE",
    "DELETE {} WHERE TRUE",
    "MERGE {} t USING out.t s ON TRUE WHEN MATCHED THEN DELETE",
    "TRUNCATE TABLE {}",
    "CREATE OR REPLACE MATERIALIZED VIEW {} AS SELECT 1",
    "CREATE TABLE IF NOT EXISTS {}(a INT64)",
    "CREATE SEARCH INDEX i ON {}(ALL COLUMNS)",
    "CREATE OR REPLACE ROW ACCESS POLICY p ON {} FILTER USING (TRUE)",
    "DROP TABLE IF EXISTS {}",
    "ALTER TABLE {} SET OPTIONS (description = 'x')",
    'GRANT `roles/bigquery.dataViewer` ON TABLE {} TO "user:a"',
    "LOAD DATA OVERWRITE {} FROM FILES (uris = [])",
    "SELECT ';'; IF CASE WHEN a THEN b END THEN DELETE FROM {} WHERE TRUE; END IF",
    "BEGIN SELECT 1; EXCEPTION WHEN ERROR THEN again: LOOP DROP TABLE {}; END LOOP; END",
    "CREATE PROCEDURE out.t() BEGIN DROP TABLE {}; END",
]
UNKNOWN = [
    "EXECUTE IMMEDIATE 'SELECT 1'",
    "CALL raw.refresh()",
    "EXPORT DATA OPTIONS (uri = 'x') AS SELECT 1",
    "DROP SCHEMA out CASCADE",
    "SET @@dataset_id = 'out'; DELETE FROM t WHERE TRUE",
    "WITH a AS (SELECT 1) INSERT INTO raw.events SELECT * FROM a",
]
HARMLESS = [
    "DECLARE x INT64; SET x = 1; ASSERT x = 1 AS 'DROP TABLE raw.events' -- ; DROP TABLE raw.events",
    "BEGIN TRANSACTION; CREATE TEMP TABLE temp AS SELECT 1; DELETE temp WHERE TRUE; COMMIT",
    'CREATE TEMP FUNCTION f() RETURNS INT64 LANGUAGE js AS r"""a; delete b.c;"""',
]


def test_every_kind_of_write_is_judged_by_its_target(team):
    resolver, action = resolver_on_a_branch(team)
    guard = Guard(team.workspace.engine("w"), resolver._names)
    for script in [*HARMLESS, *(write.format("`acme-data.out.t`") for write in WRITES)]:
        resolver.guard(guard, action, script)
    outside = ["raw.events", "`acme-data`.out.other", "acme-data.out.other", "`elsewhere.out.t`"]
    for script in [*UNKNOWN, *(write.format(name) for write in WRITES for name in outside)]:
        with pytest.raises(UsageError, match="Refused on a branch"):
            resolver.guard(guard, action, script)


@on("bigquery")
def test_only_table_names_are_rewritten(team):
    resolver, _ = resolver_on_a_branch(team)
    template = """
        SELECT out.t, EXTRACT(DAY FROM out.t), '`acme-data.out.t`' -- `acme-data.out.t`
        FROM {} AS out, {} JOIN {} JOIN {} JOIN `acme-data.out.other` JOIN raw.events;
        DROP VIEW {}
    """
    spellings = ["`acme-data.out.t`", "acme-data.out.t", "`acme-data`.`out`.t", "out.t", "out.t"]
    rewritten = resolver.rewrite(template.format(*spellings), lambda relation: f"<{relation}>")
    assert rewritten == template.format(*["<mine_out.t>"] * 5)
