"""Incrementals and snapshots, whose SQL dbt writes for PostgreSQL."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.engines.risingwave.team import EVENTS, key, model, names

CUSTOM = """{% macro get_incremental_mine_sql(given) %}
  {{ get_delete_insert_merge_sql(given.target_relation, given.temp_relation, given.unique_key, given.dest_columns, none) }}
{% endmacro %}{% macro get_incremental_merging_sql(given) %}
  {{ get_merge_sql(given.target_relation, given.temp_relation, given.unique_key, given.dest_columns) }}
{% endmacro %}"""  # noqa: E501


def incremental(columns="id, amount", **config):
    return model("incremental", f"select {columns} from {EVENTS}", **config)


def with_tests(team, *models):
    tests = {f"live/tests/small_{m}.sql": f"select * from {{{{ ref('{m}') }}}} where id > 99" for m in models}
    team.project.write(tests)


@pytest.mark.parametrize("checked", [False, True])
def test_each_strategy(team, checked):
    merge, wide = {"incremental_strategy": "merge", "unique_key": "id"}, "id, amount, amount as first"
    replaced, both = [(1, 10), (2, 25), (3, 30)], [(1, 10), (2, 20), (2, 25), (3, 30)]
    cases = {
        "one": (incremental(unique_key="id"), replaced),
        "several": (incremental(unique_key=["id", "amount"]), both),
        "commas": (incremental(unique_key="id, coalesce(id, 0)"), replaced),
        "append": (incremental(unique_key="id", incremental_strategy="append"), both),
        "bounded": (
            incremental(unique_key="id", incremental_predicates=["DBT_INTERNAL_DEST.amount < 15"]),
            both,
        ),
        "merged": (incremental(**merge), replaced),
        "newer": (
            incremental(**merge, predicates=["dbt_internal_source.amount < dbt_internal_dest.amount"]),
            both,
        ),
        "partly": (incremental(wide, **merge, merge_exclude_columns=["first"]), replaced),
        "custom": (incremental(unique_key="id", incremental_strategy="mine"), replaced),
        "merging": (
            incremental(
                wide, unique_key="id", incremental_strategy="merging", merge_update_columns=["amount"]
            ),
            replaced,
        ),
    }
    team.models(**{name: text for name, (text, _) in cases.items()})
    team.project.write({"live/macros/mine.sql": CUSTOM})
    if checked:
        with_tests(team, *cases)
    team.sync()
    before = team.objects()
    team.sql("DELETE FROM raw.events; INSERT INTO raw.events VALUES (2, 25), (3, 30)")
    team.sync()
    assert {name: team.rows(name) for name in cases} == {name: rows for name, (_, rows) in cases.items()}
    assert team.values("partly", "first") == team.values("merging", "first") == [10, 20, 30]
    assert (team.objects(), team.leftovers()) == (before, [])


@pytest.mark.parametrize("strategy", ["delete+insert", "mine"])
def test_on_schema_change(team, strategy):
    def models(columns):
        config = {"unique_key": "id", "incremental_strategy": strategy}
        policies = ("ignore", "fail", "append_new_columns", "sync_all_columns")
        team.models(**{name: incremental(columns, on_schema_change=name, **config) for name in policies})

    team.project.write({"live/macros/mine.sql": CUSTOM})
    models("id, amount")
    team.models(star=model("view", "select * from {{ ref('append_new_columns') }}"))
    team.sync()
    team.sql("DELETE FROM raw.events WHERE id = 1")
    models("id, amount, 1 as a, 'b'::varchar as b")
    assert names(team.sync(ok=False).failed) == ["fail"]
    widened = [(1, 10, None, None), (2, 20, 1, "b")]
    assert team.rows("star", "*") == team.rows("sync_all_columns", "*") == widened
    assert team.rows("ignore", "*") == [(1, 10), (2, 20)]

    models("id, 1.5 as a")
    assert sorted(names(team.sync(ok=False).failed)) == ["fail", "ignore"]
    assert team.rows("sync_all_columns", "*") == [(1, None), (2, 1.5)]
    assert team.rows("append_new_columns", "*") == [(1, 10, None, None), (2, None, 2, None)]
    assert (team.rows("ignore"), team.leftovers()) == ([(1, 10), (2, 20)], [])


def test_a_value_that_does_not_fit_deletes_no_row(team):
    team.models(keyed=incremental(unique_key="id"))
    team.sync()
    team.models(keyed=incremental("id, amount * 10000000000 as amount", unique_key="id"))
    assert "out of range" in team.sync(ok=False).failed[key("keyed")]
    assert (team.values("keyed"), team.leftovers()) == ([10, 20], [])


def test_a_new_column_that_would_break_anothers_view_is_refused(team):
    def models(columns):
        team.models(keyed=incremental(columns, unique_key="id", on_schema_change="append_new_columns"))
        config = "{{ config(unique_key='id', strategy='check', check_cols='all') }}"
        text = f"{{% snapshot history %}}{config} select {columns} from {EVENTS}{{% endsnapshot %}}"
        team.project.write({"live/snapshots/history.sql": text})

    models("id, amount")
    team.sync()
    for name in ("keyed", "history"):
        team.sql(f"CREATE VIEW public.all_{name} AS SELECT * FROM main.{name}")
        team.sql(f"CREATE VIEW public.some_{name} AS SELECT id FROM (SELECT * FROM main.{name}) AS q")
    models("id, amount, 1 as more")
    failed = team.sync(ok=False).failed
    for name in ("keyed", "history"):
        assert f"defines: view public.all_{name}. " in failed[key(name)]
        assert len(team.sql(f"SELECT * FROM public.all_{name}")) == 2
        team.sql(f"DROP VIEW public.all_{name}")
    team.sync()
    assert team.values("keyed", "more") == [1, 1]
    assert (len(team.sql("SELECT * FROM public.some_history")), team.leftovers()) == (4, [])


def test_snapshots(team):
    team.sql(
        "ALTER TABLE raw.events ADD COLUMN changed timestamp; UPDATE raw.events SET changed = '2024-01-01'"
    )
    check = "strategy='check', check_cols=['amount']"
    configs = {
        "plain": f"unique_key='id', {check}",
        "timed": "unique_key=['id'], strategy='timestamp', updated_at='changed', hard_deletes='invalidate'",
        "marked": f"unique_key='id', {check}, hard_deletes='new_record', "
        """dbt_valid_to_current="'9999-12-31'::timestamp" """,
    }
    for name, config in configs.items():
        text = f"{{% snapshot {name} %}}{{{{ config({config}) }}}} select * from {EVENTS}{{% endsnapshot %}}"
        team.project.write({f"live/snapshots/{name}.sql": text})
    team.sync()
    team.sql("DELETE FROM raw.events WHERE id = 1; UPDATE raw.events SET amount = 25, changed = '2024-02-01'")
    team.sync()

    def history(name):
        return sorted(
            team.rows(name, "id, amount, coalesce(dbt_valid_to > '9000-01-01', true) AS is_current")
        )

    assert history("plain") == [(1, 10, True), (2, 20, False), (2, 25, True)]
    assert history("timed") == [(1, 10, False), (2, 20, False), (2, 25, True)]
    assert history("marked") == [(1, 10, False), (1, 10, True), (2, 20, False), (2, 25, True)]
    assert team.leftovers() == []


def test_a_microbatch_model_publishes_only_the_windows_that_pass(team):
    today = datetime.now(UTC).date()
    team.sql("ALTER TABLE raw.events ADD COLUMN happened timestamp")
    team.sql(f"UPDATE raw.events SET happened = date '{today}' - id + 1")
    sources = "sources: [{name: raw, tables: [{name: events, config: {event_time: happened}}]}]"
    team.project.write({"live/models/sources.yml": sources})
    batches = {"event_time": "happened", "batch_size": "day", "begin": str(today - timedelta(1))}
    team.models(daily=incremental("*", incremental_strategy="microbatch", unique_key="id", **batches))
    with_tests(team, "daily")
    team.sync()
    team.sql(f"UPDATE raw.events SET amount = amount + 1; INSERT INTO raw.events VALUES (100, 0, '{today}')")
    team.sync(ok=False)
    assert (team.values("daily"), team.leftovers()) == ([10, 21], [])
    team.sql("DELETE FROM raw.events WHERE id = 100")
    team.sync()
    assert (team.values("daily"), team.leftovers()) == ([11, 21], [])


INSERT, DROP = r'^INSERT INTO "main"."kept"', r'^DROP TABLE.*"kept__pipelines'


@pytest.mark.parametrize(
    ("config", "columns", "moment"),
    [
        ({}, "", INSERT),
        ({}, "", DROP),
        ({"on_schema_change": "append_new_columns"}, ", 1 as more", INSERT),
        ({"on_schema_change": "append_new_columns"}, ", 1 as more", DROP),
        ({"pre_hook": "delete from {{ this }} where id = 2"}, "", INSERT),
        ({"pre_hook": "delete from {{ this }} where id = 9"}, "", r'^DELETE FROM "main"."kept"'),
        ({"unique_key": "id"}, "", INSERT),
    ],
)
def test_a_write_that_is_cut_off_loses_and_doubles_no_row(team, config, columns, moment):
    team.configure(retries=0, lease_seconds=1)
    team.models(kept=incremental(**config | {"pre_hook": []}))
    team.sync()
    team.models(kept=incremental(f"id, amount{columns}", **config))
    team.sql("DELETE FROM raw.events; INSERT INTO raw.events VALUES (2, 25)")
    with team.cut_off(moment):
        team.sync(ok=False)
    if "unique_key" in config:  # only the staged rows still have it
        team.sql("DELETE FROM raw.events")
    team.sync()
    replaces = "unique_key" in config or "id = 2" in config.get("pre_hook", "")
    assert (team.values("kept"), team.leftovers()) == ([10, 25] if replaces else [10, 20, 25], [])
    assert not team.sync().built


@pytest.mark.parametrize("by", ["hand", "a project hook"])
def test_another_write_after_a_failed_query_is_not_taken_for_the_append(team, by):
    team.sql("CREATE TABLE raw.divisor AS SELECT 1 AS n")
    team.models(
        kept=model("incremental", f"select id, amount / (select n from raw.divisor) as amount from {EVENTS}")
    )
    team.sync()
    team.sql("UPDATE raw.divisor SET n = 0; DELETE FROM raw.events; INSERT INTO raw.events VALUES (3, 30)")
    delete = "DELETE FROM main.kept WHERE id = 1"
    if by != "hand":
        team.project.write({"live/dbt_project.yml": f"name: live\nprofile: live\non-run-start: {delete}"})
    assert "division by zero" in team.sync(ok=False).failed[key("kept")]
    team.sql(f"UPDATE raw.divisor SET n = 1; {delete}")
    team.sync()
    assert team.values("kept") == [20, 30]


def test_a_failed_post_hook_and_then_new_data_append_each_batch_once(team):
    team.sql("CREATE TABLE raw.log (n int)")
    team.models(kept=incremental(post_hook="insert into raw.log values (1)"))
    team.sync()
    team.sql("DROP TABLE raw.log")
    for id in (3, 4):
        team.sql(f"DELETE FROM raw.events; INSERT INTO raw.events VALUES ({id}, {id}0)")
        team.sync(ok=False)
    team.sql("CREATE TABLE raw.log (n int)")
    team.sync()
    assert (team.values("kept"), team.sql("SELECT n FROM raw.log")) == ([10, 20, 30, 40], [{"n": 1}])


def test_rows_that_the_server_refuses_are_kept_and_named_until_a_full_refresh(team):
    team.sql("CREATE SCHEMA main; CREATE TABLE main.kept (id int, amount int NOT NULL)")
    team.models(kept=incremental(unique_key="id"))
    team.sync()
    team.sql("UPDATE raw.events SET amount = NULL WHERE id = 2")
    assert "not-null" in team.sync(ok=False).failed[key("kept")]
    [staged] = team.leftovers()
    assert f"the rows of main.{staged}" in team.sync(ok=False).failed[key("kept")]
    team.build(full_refresh=True)
    assert (team.values("kept"), team.leftovers()) == ([10, None], [])
