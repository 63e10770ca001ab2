"""Write, check, publish, on the two engines with transactions."""

import json
from datetime import date, timedelta

import pytest

from pipelines.core.errors import UsageError
from pipelines.core.report import Listener
from pipelines.core.requests import sync_request
from pipelines.execution.executor import execute
from pipelines.sensors.watch import StreamWatch
from tests.support.checked import DBT_PROJECT, ORDERS, Mart, dbt_model
from tests.support.samples import column_tests
from tests.support.servers import database

NOT_NULL = ("amount", ["not_null"])
ALL = f"select id, amount from {ORDERS}"
NEW = ALL + " {% if is_incremental() %} where id not in (select id from {{ this }}) {% endif %}"
SQLX_ALL = 'select id, amount from ${ref("raw", "orders")}'
SQLX_NEW = SQLX_ALL + " ${when(incremental(), `where id not in (select id from ${self()})`)}"
ASSERTED = 'assertions: {nonNull: ["amount"]}'


@pytest.fixture(params=["duckdb", "postgres"])
def mart(request, project, tmp_path):
    with database(request.param, tmp_path) as engine:
        yield Mart(project, engine)
        project.close()


def test_readers_keep_the_last_good_version_of_every_kind(mart):
    models = {
        "whole": dbt_model(ALL, materialized="table"),
        "keyed": dbt_model(ALL, materialized="incremental", unique_key="id"),
        "appended": dbt_model(NEW, materialized="incremental"),
        "opted_out": dbt_model(ALL, materialized="table", publish="always"),
    }
    tested = "{name: copy, columns: [{name: amount, data_tests: [not_null]}]}"
    copy = f"  - {{name: copies, schema: mart, tables: [{tested}]}}"
    mart.dbt(
        {
            **{f"models/{name}.sql": text for name, text in models.items()},
            "models/total.sql": "select sum(amount) as total from {{ ref('whole') }}",
            "models/tests.yml": column_tests(**dict.fromkeys(models, NOT_NULL)) + f"sources:\n{copy}",
            "seeds/rates.csv": "id,amount\n1,1\n2,2\n",
            "seeds/tests.yml": column_tests(rates=NOT_NULL).replace("models:", "seeds:"),
        }
    ).sqlx(
        x_whole=f'config {{type: "table", {ASSERTED}}} {SQLX_ALL}',
        x_appended=f'config {{type: "incremental", {ASSERTED}}} {SQLX_NEW}',
        x_opted_out=f'config {{type: "table", tags: ["publish:always"], {ASSERTED}}} {SQLX_ALL}',
    ).configure('[transfers."db/mart/copy"]\nfrom = "db/raw/orders"\nkey = ["id"]\n').syncs()
    held = ["appended", "copy", "keyed", "rates", "whole", "x_appended", "x_whole"]

    mart.sql("insert into raw.orders values (3, null)")
    report = mart.dbt({"seeds/rates.csv": "id,amount\n1,1\n2,2\n3,\n"}).fails()
    assert sorted(report.failed) == [f"db/mart/{name}" for name in held]
    assert all("Readers still have the earlier version" in problem for problem in report.failed.values())
    assert {name: mart.ids(name) for name in held} == {name: [1, 2] for name in held}
    assert mart.ids("opted_out") == mart.ids("x_opted_out") == [1, 2, 3]
    assert mart.sql("select total from mart.total") == [(30,)]
    assert [len(result.verdict.sample) for result in report.checks.values()] == [1] * 9
    assert sorted(mart.fails().failed) == sorted(report.failed)

    mart.sql("update raw.orders set amount = 30 where id = 3")
    mart.dbt({"seeds/rates.csv": "id,amount\n1,1\n2,2\n3,3\n"}).syncs()
    assert {name: mart.ids(name) for name in held} == {name: [1, 2, 3] for name in held}
    assert mart.sql("select total from mart.total") == [(60,)]
    assert not mart.syncs().checks
    tables = mart.project.workspace.engine("db").tables("mart")
    assert sorted(tables) == sorted([*held, "opted_out", "x_opted_out", "total"])


def test_a_first_build_is_published_and_a_project_can_opt_out(mart):
    mart.sql("insert into raw.orders values (3, null)")
    files = {
        "models/whole.sql": dbt_model(ALL, materialized="table"),
        "models/below.sql": dbt_model("select * from {{ ref('whole') }}", materialized="table"),
        "models/tests.yml": column_tests(whole=NOT_NULL),
    }
    assert list(mart.dbt(files).fails().held) == ["db/mart/below"]
    assert mart.ids("whole") == [1, 2, 3]
    mart.sql("insert into raw.orders values (4, 40)")
    mart.fails()
    assert mart.ids("whole") == [1, 2, 3]
    mart.configure('publish = "always"\n').fails()
    assert mart.ids("whole") == [1, 2, 3, 4]


def test_a_rejected_build_keeps_its_stored_failures_and_is_retried_on_new_data(mart, monkeypatch):
    monkeypatch.setattr("pipelines.core.records._FIRST_RETRY_SECONDS", 200)
    stored = {"not_null": {"config": {"store_failures": True, "alias": "bad", "schema": "audit"}}}
    files = {"models/log.sql": dbt_model(ALL, materialized="incremental")}  # appends all at every build
    mart.dbt({**files, "models/tests.yml": column_tests(log=("amount", [stored]))})
    mart.configure('[streams."db/raw/orders"]\n').syncs()

    def is_due():
        return bool(StreamWatch(mart.project.workspace, "db/raw/orders").decide(lambda *_: ()).request)

    mart.sql("insert into raw.orders values (3, null)")
    mart.fails()
    assert mart.sql("select id, amount from mart_audit.bad") == [(3, None)]
    assert not is_due()
    mart.sql("delete from raw.orders where id = 3")
    assert is_due()
    mart.syncs()
    assert mart.ids("log") == [1, 2]  # the source is as it was when these were appended
    assert mart.sql("select * from mart_audit.bad") == []


def test_a_check_of_two_tables_sees_the_new_version_of_both(mart):
    def related(to):
        return "id", [{"relationships": {"arguments": {"to": f"ref('{to}')", "field": "id"}}}]

    models = {f"models/{name}.sql": dbt_model(ALL, materialized="table") for name in ("a", "b", "c")}
    mart.dbt(
        {**models, "models/tests.yml": column_tests(a=related("c"), b=related("a"), c=related("b"))}
    ).syncs()
    mart.sql("insert into raw.orders values (3, 30)")
    assert len(mart.syncs().checks) == 3
    mart.dbt({"models/a.sql": dbt_model(f"{ALL} union all select 9, 9", materialized="table")}).fails()
    assert mart.ids("a") == [1, 2, 3]


def test_checks_see_what_hooks_did_and_hooks_see_the_real_name(mart):
    hooks = [
        "delete from {{ this }} where {{ this.name }}.amount is null",
        "insert into raw.audit select '{{ this.name }}', count(*) from {{ this }}",
        "commit",
        "vacuum analyze {{ this }}",
    ]
    mart.sql("create table raw.audit (name text, n bigint)")
    model = dbt_model(ALL, materialized="table", post_hook=hooks)
    mart.dbt({"models/whole.sql": model, "models/tests.yml": column_tests(whole=NOT_NULL)}).syncs()
    mart.sql("insert into raw.orders values (3, null), (4, 40)")
    mart.syncs()
    assert mart.sql("select * from raw.audit order by n") == [("whole", 2), ("whole", 3)]


@pytest.mark.parametrize("where", ["model", "project"])
def test_a_failed_hook_is_retried_without_appending_again(mart, where):
    hook = "insert into raw.loads values (1)"
    after = {"post_hook": {"sql": hook, "transaction": False}} if where == "model" else {}
    end = "on-run-end: ['insert into raw.loads values ({{ results | length }})']" * (where == "project")
    model = dbt_model(ALL, materialized="incremental", **after)
    mart.dbt({"dbt_project.yml": DBT_PROJECT + end, "models/log.sql": model})
    mart.fails()
    mart.fails()
    [(body,)] = mart.sql("select body from pipelines_state.records where name = 'asset:db/mart/log'")
    assert json.loads(body)["failures"] == 2  # the wait between sensors' tries has doubled
    mart.sql("create table raw.loads (n int)")
    mart.syncs()
    mart.syncs()
    assert (mart.ids("log"), mart.sql("select n from raw.loads")) == ([1, 2], [(1,)])


def test_python_models_are_checked_too(project, tmp_path):
    body = "def model(dbt, session):\n    return dbt.source('raw', 'orders')"
    models = {"as_relation": "", "as_table": ".to_arrow_table()", "as_reader": ".to_arrow_reader(1)"}
    files = {f"models/{name}.py": body + ending for name, ending in models.items()}
    mart = Mart(project, {"type": "duckdb"})
    mart.dbt({**files, "models/tests.yml": column_tests(**dict.fromkeys(models, NOT_NULL))}).syncs()
    mart.sql("insert into raw.orders values (3, null)")
    assert len(mart.fails().failed) == 3
    assert [mart.ids(name) for name in models] == [[1, 2]] * 3


def test_a_misspelt_publish_is_refused_and_setting_it_builds_nothing(project):
    def log(**config):
        return {"models/log.sql": dbt_model(ALL, materialized="incremental", **config)}

    mart = Mart(project, {"type": "duckdb"})
    mart.dbt(log()).syncs()
    with pytest.raises(UsageError, match=r"log\.sql: publish is 'allways'\. Did you mean 'always'"):
        mart.dbt(log(publish="allways")).syncs()
    mart.dbt(
        {
            "models/log.sql": log()["models/log.sql"],
            "dbt_project.yml": DBT_PROJECT + "models: {+publish: always}",
        }
    )
    assert not mart.syncs().built
    assert not project.workspace.graph.nodes["db/mart/log"].checked


def test_a_microbatch_model_tries_each_window_and_gives_the_first_failures_cause(mart):
    first = date.today() - timedelta(days=3)
    failing = "{% set day = model.batch.event_time_start.date() | string if model.batch else '' %}"
    failing += f"{{{{ log('batch ' ~ day, true) }}}} select id, cast('{first}' as timestamp) as happened"
    failing += f" {{{{ ', no_such_column' if day > '{first}' }}}} from {ORDERS}"
    batches = {"event_time": "happened", "begin": str(first), "batch_size": "day", "unique_key": "id"}
    if mart.engine["type"] == "duckdb":
        del batches["unique_key"]
    model = dbt_model(failing, materialized="incremental", incremental_strategy="microbatch", **batches)
    workspace, lines, listener = mart.dbt({"models/daily.sql": model}).project.workspace, [], Listener()
    listener.log = lines.append
    problem = execute(workspace, sync_request(workspace.graph), listener=listener).failed["db/mart/daily"]
    assert f"3 windows ({first + timedelta(days=1)} to {first + timedelta(days=3)}) of 4 failed" in problem
    assert "no_such_column" in problem
    assert len([line for line in lines if line.startswith("batch 2")]) == 4
