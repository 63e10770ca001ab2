"""Independent projects run at the same time. Each side waits for the other to start, so nothing is timed."""

import threading
from pathlib import Path

from pipelines.core.report import Listener
from pipelines.core.requests import sync_request
from pipelines.execution.executor import execute
from tests.support.samples import SQLX_SETTINGS
from tests.support.servers import engines_toml

PATIENCE_SECONDS = 60
# A sequence is the one thing that a transaction changes for all to see.
MEET = f"""
create sequence arrivals;
create function meet() returns int language plpgsql as $$ begin
  perform nextval('public.arrivals');
  for i in 1..{PATIENCE_SECONDS * 50} loop
    if (select last_value from public.arrivals) > 1 then return 1; end if;
    perform pg_sleep(0.02);
  end loop;
  raise 'The other project never started.';
end $$
"""
DUCKDB = {"type": "duckdb"}


class Meeting(Listener):
    """Holds each of `keys` at its start until all have started, and notes the order of events."""

    def __init__(self, *keys):
        self._keys, self._barrier = keys, threading.Barrier(len(keys) or 1, timeout=PATIENCE_SECONDS)
        self.events = []

    def started(self, step):
        self.events.append(("started", step.id))
        if step.id in self._keys:
            self._barrier.wait()

    def built(self, node, built):
        self.events.append(("built", node.key))


def dbt(name, model, more=""):
    return {
        f"{name}/dbt_project.yml": f"name: {name}\nprofile: unused\n{more}",
        f"{name}/models/m.sql": model,
    }


def sqlx(name):
    return {
        f"{name}/workflow_settings.yaml": SQLX_SETTINGS.replace("reports", name),
        f"{name}/definitions/m.sqlx": 'config {type: "table"}\nselect 1 as id',
    }


def sync(project, engines, projects, files, listener):
    listed = (f'[projects.{n}]\npath = "{n}"\nengine = "{e}"\nschema = "{n}"\n' for n, e in projects.items())
    project.env = "prod"
    project.write({"pipelines.toml": engines_toml(**engines) + "".join(listed), **files})
    report = execute(project.workspace, sync_request(project.workspace.graph), listener=listener)
    assert report.ok, report.failed
    return report


def test_two_dbt_projects_wait_for_each_other_in_sql_and_keep_their_own_state(project, postgres):
    project.write({"pipelines.toml": engines_toml(db=postgres)}).sql("db", MEET)
    seen = "'{{ project_name }} {{ var('own') }} {{ invocation_id }} {{ selected_resources[0] }}'"
    hook = f'post_hook="update {{{{ this }}}} set after = {seen}"'
    model = f"{{{{ config(materialized='table', {hook}) }}}}\n"
    model += f"select public.meet() as met, {seen} as before, '' as after"
    files = dbt("one", model, "vars: {own: 1}") | dbt("two", model, "vars: {own: 2}")
    sync(project, {"db": postgres}, {"one": "db", "two": "db"}, files, Listener())
    ids = set()
    for number, name in enumerate(("one", "two"), 1):
        [row] = project.sql("db", f"select * from {name}.m")
        own_name, own_var, invocation, selected = row["before"].split()
        assert (own_name, own_var, selected) == (name, str(number), f"model.{name}.m")
        assert row["after"] == row["before"]
        ids.add(invocation)
    assert len(ids) == 2


def test_dbt_and_sqlx_on_four_engines_all_overlap(project, postgres):
    engines = {"a": DUCKDB, "b": DUCKDB, "c": DUCKDB, "pg": postgres}
    projects = {"local": "a", "first": "b", "second": "c", "served": "pg"}
    files = dbt("local", "select 1 as id") | dbt("served", "select 1 as id") | sqlx("first") | sqlx("second")
    keys = {f"{engine}/{name}/m" for name, engine in projects.items()}
    assert set(sync(project, engines, projects, files, Meeting(*keys)).built) == keys


def test_projects_that_need_the_working_directory_take_turns(project):
    model = "{{ config(materialized='table') }}\nselect * from 'own.csv'"
    files = dbt("one", model) | dbt("two", model) | {"one/own.csv": "n\n1\n", "two/own.csv": "n\n2\n"}
    listener, before = Meeting(), Path.cwd()
    sync(project, {"a": DUCKDB, "b": DUCKDB}, {"one": "a", "two": "b"}, files, listener)
    assert [event for event, _ in listener.events] == ["started", "built"] * 2
    assert (project.sql("a", "from one.m"), project.sql("b", "from two.m")) == ([{"n": 1}], [{"n": 2}])
    assert Path.cwd() == before


def test_a_reader_of_a_project_waits_for_its_closing_hooks(project, postgres):
    sources = "sources: [{name: one, tables: [{name: m}]}]"
    table = "{{ config(materialized='table') }}\n"
    files = dbt("one", table + "select 1 as id", "on-run-end: update one.m set id = 2")
    files |= {"one/models/later.sql": table + "select id from {{ ref('m') }}", "two/models/s.yml": sources}
    files |= dbt("two", table + "select id from {{ source('one', 'm') }}")
    sync(project, {"db": postgres}, {"one": "db", "two": "db"}, files, Listener())
    assert project.sql("db", "select id from two.m") == [{"id": 2}]
