"""Staged builds of dbt models, SQLX tables and transfers: what readers see, and what stays on the table."""

import json
import time

import pytest
from google.cloud import bigquery as google

from pipelines.core.graph import Relation
from pipelines.engines.bigquery.target import Target
from pipelines.state.recorder import Recorder
from tests.engines.bigquery.proxy import ANY_JOB
from tests.support.servers import engines_toml

TAG = "projects/p/locations/us/taxonomies/1/policyTags/2"
POLICY = "CREATE ROW ACCESS POLICY everyone ON mart.t GRANT TO ('allUsers') FILTER USING (TRUE)"
KEY = "cloud/mart/t"
both_tools = pytest.mark.parametrize("tool", ["dbt", "sqlx"])


class Shop:
    """A model `mart.t` over `raw.orders (id, amount)`, whose check refuses a NULL amount."""

    def __init__(self, project, settings, tool):
        self.project, self.tool = project, tool
        project.env, schema = "prod", 'schema = "mart"' * (tool == "dbt")
        toml = engines_toml(cloud={**settings, "job_retry_deadline_seconds": 1})
        project.write({"pipelines.toml": f'{toml}[projects.shop]\npath = "shop"\n{schema}'})
        self.sql("CREATE SCHEMA raw; CREATE TABLE raw.orders AS SELECT 1 AS id, 10 AS amount")
        self.sql("CREATE TABLE raw.log (n INT64)")

    def define(self, kind, select="*", *, checked=True, key=False, cluster=False, before=None, after=None):
        """An incremental reads the orders above its own highest id. THIS stands for the table."""
        if self.tool == "dbt":
            hooks = {"pre_hook": before, "post_hook": after}
            config = {name: sql.replace("THIS", "{{ this }}") for name, sql in hooks.items() if sql}
            config |= {"materialized": kind, "on_schema_change": "append_new_columns"}
            config |= {"unique_key": "id"} if key else {}
            config |= {"cluster_by": ["id"]} if cluster else {}
            tests = "models: [{name: t, columns: [{name: amount, data_tests: [not_null]}]}]" * checked
            files = {
                "dbt_project.yml": "name: shop\nprofile: shop\n",
                "models/schema.yml": f"sources: [{{name: raw, tables: [{{name: orders}}]}}]\n{tests}",
                "models/t.sql": f"{{{{ config({', '.join(f'{k}={v!r}' for k, v in config.items())}) }}}}"
                f"select {select} from {{{{ source('raw', 'orders') }}}} "
                "{% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}",
            }
        else:
            config = {"type": kind} | ({"assertions": {"nonNull": ["amount"]}} if checked else {})
            config |= {"onSchemaChange": "EXTEND"} if kind == "incremental" else {}
            config |= {"uniqueKey": ["id"]} if key else {}
            config |= {"bigquery": {"clusterBy": ["id"]}} if cluster else {}
            blocks = {"pre_operations": before, "post_operations": after}
            files = {
                "workflow_settings.yaml": "defaultProject: acme\ndefaultDataset: mart\n"
                "dataformCoreVersion: 3.0.62",
                "definitions/orders.sqlx": 'config { type: "declaration", schema: "raw" }',
                "definitions/t.sqlx": f'config {json.dumps(config)}\nSELECT {select} FROM ${{ref("orders")}} '
                "${when(incremental(), `WHERE id > (SELECT MAX(id) FROM ${self()})`)}\n"
                + "".join(f"{n} {{ {s.replace('THIS', '${self()}')} }}\n" for n, s in blocks.items() if s),
            }
        self.project.write({f"shop/{name}": text for name, text in files.items()})
        return self

    def sql(self, sql):
        return self.project.sql("cloud", sql)

    def order(self, id, amount):
        self.sql(f"INSERT INTO raw.orders VALUES ({id}, {amount})")
        return self

    def syncs(self):
        report = self.project.sync()
        assert report.ok, (report.failed, report.checks)
        return report

    def rows(self, table="mart.t"):
        return sorted((tuple(row.values()) for row in self.sql(f"SELECT * FROM {table}")), key=repr)

    @property
    def engine(self):
        return self.project.workspace.engine("cloud")


@pytest.fixture
def shop(project, settings, tool):
    return Shop(project, settings, tool)


def table_of(engine, name="t"):
    return engine.catalog.get(Relation("mart", name))


def decorate(engine, *, tag=False, cluster=False):
    """Does what someone outside the project might."""
    client, table = engine.api.client, table_of(engine)
    tags = google.PolicyTagList([TAG]) if tag else None
    table.schema = [
        table.schema[0],
        google.SchemaField("amount", "INTEGER", description="Net", policy_tags=tags),
    ]
    table.description, table.clustering_fields = "Ours", ["amount"] if cluster else table.clustering_fields
    client.update_table(table, ["schema", "description", *["clustering_fields"] * cluster])
    policy = client.get_iam_policy(table)
    policy["roles/bigquery.dataViewer"] = {"user:reader@example.com"}
    client.set_iam_policy(table, policy)


def assert_decorated(engine, *, tag=False, cluster=False):
    table = table_of(engine)
    amount = table.schema[1]
    assert (table.description, amount.description, table.expires) == ("Ours", "Net", None)
    assert not tag or amount.policy_tags.names == (TAG,)
    assert not cluster or table.clustering_fields == ["amount"]
    assert engine.api.client.get_iam_policy(table)["roles/bigquery.dataViewer"] == {"user:reader@example.com"}
    assert not [name for name in engine.tables("mart") if name.startswith("pipelines")]


def has_row_policy(engine):
    return Target(engine, Relation("mart", "t")).is_protected


@both_tools
@pytest.mark.parametrize(("kind", "key"), [("table", False), ("incremental", True)])
def test_readers_keep_the_old_version_until_the_checks_pass(shop, proxy, kind, key):
    shop.define(kind, key=key, after="INSERT INTO raw.log SELECT COUNT(*) FROM THIS").syncs()
    decorate(shop.engine)
    report = shop.order(2, "NULL").project.sync()
    assert "was not published" in report.failed[KEY]
    assert [result.verdict.failing_rows for result in report.checks.values()] == [1]
    assert (shop.rows(), shop.rows("raw.log")) == ([(1, 10)], [(1,)])
    assert proxy.seen(r'PATCH \S+/pipelines_stage\S+ \{"expirationTime": "\d+"')
    assert_decorated(shop.engine)

    shop.sql("UPDATE raw.orders SET amount = 20 WHERE id = 2")
    assert list(shop.syncs().built) == [KEY]
    assert (shop.rows(), shop.rows("raw.log")) == ([(1, 10), (2, 20)], [(1,), (2,)])
    assert_decorated(shop.engine)

    shop.order(3, 30).define(kind, "*, id AS again", key=key).syncs()
    assert shop.rows()[-1] == (3, 30, 3)
    assert_decorated(shop.engine)


@both_tools
def test_policy_tags_and_outside_clustering_survive_without_checks_too(shop):
    shop.define("table", checked=False).syncs()
    decorate(shop.engine)
    shop.order(2, 20).syncs()
    assert_decorated(shop.engine)
    decorate(shop.engine, tag=True, cluster=True)
    shop.order(3, 30).syncs()
    assert len(shop.rows()) == 3
    assert_decorated(shop.engine, tag=True, cluster=True)
    shop.define("table", "*, 1 AS added", checked=False).syncs()
    assert shop.rows()[0] == (1, 10, 1)
    assert_decorated(shop.engine, tag=True, cluster=True)


@both_tools
def test_a_models_own_layout_comes_and_goes_and_the_grants_stay(shop):
    shop.define("table", checked=False).syncs()
    decorate(shop.engine)
    for cluster in (True, False):
        shop.define("table", checked=False, cluster=cluster).syncs()
        assert table_of(shop.engine).clustering_fields == (["id"] if cluster else None)
        assert_decorated(shop.engine)


@both_tools
def test_row_access_policies_survive_or_the_change_is_refused(shop, proxy):
    shop.define("table").syncs()
    shop.sql(POLICY)
    shop.order(2, 20).define("table", "*, 1 AS added").syncs()
    assert shop.rows() == [(1, 10, 1), (2, 20, 1)] and has_row_policy(shop.engine)
    assert not proxy.seen(r"/mart/tables/pipelines_stage")  # where its readers could see every row
    assert "has row access policies" in shop.define("table").project.sync().failed[KEY]
    assert shop.rows() == [(1, 10, 1), (2, 20, 1)] and has_row_policy(shop.engine)


@pytest.mark.parametrize("applied", [True, False])
def test_an_account_that_may_not_list_policies_asks_a_dry_run(engine, proxy, applied):
    proxy.refuse("/rowAccessPolicies", 403, reason="accessDenied")
    statistics = {"rowLevelSecurityStatistics": {"rowLevelSecurityApplied": True}} if applied else {}
    proxy.edit_reply('"dryRun": true', lambda job: job["statistics"].update(statistics))
    assert Target(engine, Relation("d", "t")).is_protected == applied


@both_tools
def test_checks_see_what_a_hook_makes_of_the_table(shop):
    shop.define("table", after="DELETE FROM THIS WHERE amount IS NULL").syncs()
    shop.order(2, "NULL").order(3, 30).syncs()
    assert shop.rows() == [(1, 10), (3, 30)]


@pytest.mark.parametrize("tool", ["sqlx"])
def test_post_operations_see_the_variables_as_they_were_before_the_write(shop):
    before = "DECLARE newest DEFAULT (${when(incremental(), `SELECT MAX(id) FROM ${self()}`, `SELECT 0`)})"
    shop.define("incremental", before=before, after="INSERT INTO raw.log VALUES (newest)").syncs()
    shop.order(2, 20).syncs()
    assert shop.rows("raw.log") == [(0,), (1,)]


def unfiltered(shop):
    """Makes the incremental append every order each time, so that a repeated build shows."""
    for file in shop.project.root.glob("shop/*/t.sql*"):
        text = file.read_text().replace("id > (select max(id) from {{ this }})", "true")
        shop.project.write({str(file): text.replace("id > (SELECT MAX(id) FROM ${self()})", "TRUE")})
    return shop


@both_tools
@pytest.mark.parametrize("checked", [True, False])
def test_a_failed_post_hook_is_retried_without_appending_again(shop, checked):
    unfiltered(shop.define("incremental", checked=checked, after="INSERT INTO raw.log VALUES (1)")).syncs()
    shop.sql("DROP TABLE raw.log")
    shop.order(2, 20)
    for _ in range(2):
        assert KEY in shop.project.sync().failed
    shop.sql("CREATE TABLE raw.log (n INT64)")
    shop.syncs()
    assert (shop.rows(), shop.rows("raw.log")) == ([(1, 10), (1, 10), (2, 20)], [(1,)])


@both_tools
def test_a_change_to_the_table_is_not_taken_for_an_append_that_failed(shop, proxy):
    shop.define("incremental", checked=False).syncs()
    shop.order(2, 20).define("incremental", "*, 1 AS added", checked=False)
    proxy.refuse(r"(merge into|INSERT INTO) \S+mart", 403, reason="quotaExceeded")
    assert KEY in shop.project.sync().failed
    assert "added" in shop.engine.columns(Relation("mart", "t"))
    shop.syncs()
    assert shop.rows() == [(1, 10, None), (2, 20, 1)]


LIST_JOBS = r"GET \S+/jobs\?"  # which the role BigQuery Job User may not do
SHARES_A_VARIABLE = {"before": "DECLARE one DEFAULT 1", "after": "INSERT INTO raw.log VALUES (one)"}


@pytest.mark.parametrize(
    ("tool", "before", "hooks"),
    [
        ("dbt", "DELETE FROM mart.t WHERE id = 1", {"after": "SELECT 1"}),
        ("sqlx", "DELETE FROM mart.t WHERE id = 1", {"after": "SELECT 1"}),
        (
            "sqlx",
            "MERGE mart.t AS t USING (SELECT 1 AS n) AS s ON id = n WHEN MATCHED THEN DELETE",
            SHARES_A_VARIABLE,
        ),
    ],
    ids=["dbt", "sqlx", "one script"],
)
def test_a_pre_hooks_write_is_not_taken_for_an_append_that_failed(shop, proxy, before, hooks):
    select = "id, IF((SELECT COUNT(*) FROM raw.log) > 0, ERROR('Not now'), amount) AS amount"
    unfiltered(shop.define("incremental", select, checked=False)).syncs()
    if "before" in hooks:
        before = f"{hooks['before']}; {before}"
    else:
        proxy.refuse(LIST_JOBS, 403, times=99, reason="accessDenied")
    unfiltered(shop.define("incremental", select, checked=False, before=before, after=hooks["after"]))
    for file in shop.project.root.glob("shop/*/t.sql*"):  # so that only the insert reads the rows
        file.write_text(file.read_text().replace("append_new_columns", "ignore").replace("EXTEND", "IGNORE"))
    shop.sql("DELETE FROM raw.orders WHERE TRUE; INSERT INTO raw.log VALUES (1)")
    assert "Not now" in shop.order(2, 20).project.sync().failed[KEY]
    assert shop.rows() == []
    shop.sql("DELETE FROM raw.log WHERE TRUE")
    shop.syncs()
    assert shop.rows() == [(2, 20)]


@pytest.mark.parametrize(("tool", "refresh"), [("sqlx", False), ("sqlx", True)])
def test_a_script_that_fails_after_its_write_does_not_append_again(shop, refresh):
    unfiltered(shop.define("incremental", checked=False, **SHARES_A_VARIABLE)).syncs()
    shop.order(2, 20).sql("DROP TABLE raw.log")
    assert KEY in shop.project.build(KEY, full_refresh=refresh).failed
    shop.sql("CREATE TABLE raw.log (n INT64)")
    shop.syncs()
    assert (shop.rows(), shop.rows("raw.log")) == ([(1, 10)] * (2 - refresh) + [(2, 20)], [(1,)])


@pytest.mark.parametrize("tool", ["sqlx"])
@pytest.mark.parametrize("commits", [False, True])
def test_an_append_in_a_transaction_has_landed_only_if_that_committed(shop, proxy, commits):
    def in_a_transaction(listing):
        append = next(job for job in listing["jobs"] if "DATAFORM_SOURCE" in str(job))
        append["statistics"]["transactionInfo"] = {"transactionId": "1"}
        if commits:
            listing["jobs"].append(commit := json.loads(json.dumps(append)))
            commit["statistics"]["query"]["statementType"] = "COMMIT_TRANSACTION"

    shop.define("incremental", checked=False, **SHARES_A_VARIABLE).syncs()
    shop.order(2, 20).sql("DROP TABLE raw.log")
    assert KEY in shop.project.sync().failed
    proxy.edit_reply(LIST_JOBS, in_a_transaction)
    [record] = shop.engine.records.read("pipelines_state", [f"asset:{KEY}"]).values()
    assert shop.engine.settle_build(Relation("mart", "t"), json.loads(record)["write"]["note"]) == commits


@pytest.mark.parametrize(("tool", "checked"), [("dbt", True), ("sqlx", True), ("sqlx", False)])
def test_the_next_run_waits_for_an_append_that_outlived_its_run(shop, proxy, monkeypatch, checked):
    unfiltered(shop.define("incremental", checked=checked, after="INSERT INTO raw.log VALUES (1)")).syncs()
    shop.order(2, 20)
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "flush", lambda *_: None)  # as if the process had died
        proxy.requests.clear()
        shop.syncs()
    [write] = [job for job in proxy.jobs() if "pipelines_write" in job["configuration"]["labels"]]
    polls = rf"GET \S+/jobs/{write['jobReference']['jobId']}\?"
    proxy.requests.clear()
    proxy.edit_reply(polls, lambda job: job.update(status={"state": "RUNNING"}), times=3)
    shop.syncs()
    assert len(proxy.seen(polls)) > 3
    assert shop.rows() == [(1, 10), (1, 10), (2, 20)]


@pytest.mark.parametrize("tool", ["dbt"])
def test_a_seed_is_checked_and_keeps_its_grants(shop):
    def seed(rows):
        files = {
            "shop/seeds/t.csv": f"id,amount\n{rows}\n",
            "shop/dbt_project.yml": "name: shop\nprofile: shop",
        }
        tests = "seeds: [{name: t, columns: [{name: amount, data_tests: [not_null]}]}]"
        return shop.project.write({**files, "shop/seeds/schema.yml": tests}).sync()

    assert seed("1,10").ok
    decorate(shop.engine)
    assert "was not published" in seed("1,10\n2,").failed[KEY]
    assert shop.rows() == [(1, 10)]
    assert seed("1,10\n2,20").ok
    assert shop.rows() == [(1, 10), (2, 20)]
    assert_decorated(shop.engine)


@pytest.mark.parametrize("tool", ["dbt"])
def test_a_staged_model_keeps_the_meaning_of_its_dbt_features(shop, proxy):
    def model(config):
        return (
            f"{{{{ config({config}, partition_by={{'field': 'day', 'data_type': 'date'}}) }}}} "
            "select *, date '2030-01-01' as day, '{{ this.name }}{{ '{% endraw %}' }}' as own "
            "from {{ ref('inline') }}"
        )

    tests = "columns: [{name: amount, description: Gross, data_tests: [not_null]}]"
    files = {
        "dbt_project.yml": "name: shop\nprofile: shop\n"
        "on-run-end: \"{% for r in results if r.node.name == 't' %}"
        'insert into raw.log select count(*) from {{ r.node.relation_name }};{% endfor %}"',
        "models/schema.yml": "sources: [{name: raw, tables: [{name: orders}]}]\n"
        f"models: [{{name: t, description: Sales, {tests}}}, {{name: u, {tests}}}]",
        "models/inline.sql": "{{ config(materialized='ephemeral') }} "
        "select * from {{ source('raw', 'orders') }}",
        "models/t.sql": model("materialized='table', persist_docs={'relation': true, 'columns': true}"),
        "models/u.sql": model(
            "materialized='incremental', incremental_strategy='insert_overwrite', "
            "partitions=['date(2030, 1, 1)']"
        ),
    }
    shop.project.write({f"shop/{name}": text for name, text in files.items()})
    shop.syncs()
    shop.order(2, 20).syncs()
    assert len(proxy.seen('"copy":')) == 2
    for name in "tu":
        assert [(row[0], row[-1]) for row in shop.rows(f"mart.{name}")] == [
            (n, name + "{% endraw %}") for n in (1, 2)
        ]
    table = table_of(shop.engine)
    assert (table.description, table.schema[1].description) == ("Sales", "Gross")
    assert table.time_partitioning.field == "day"
    assert shop.rows("raw.log") == [(1,), (2,)]


# Transfers


@pytest.fixture
def copied(project, settings):
    project.env = "prod"
    engines = engines_toml(local={"type": "duckdb"}, cloud=settings)
    project.write(
        {"pipelines.toml": f'{engines}\n[transfers."{KEY}"]\nfrom = "local/main/orders"\nkey = ["id"]'}
    )
    project.sql("local", "CREATE TABLE orders AS SELECT range AS id, 10::BIGINT AS amount FROM range(5)")
    return project


def test_what_is_on_a_transfers_table_survives_new_rows_and_new_columns(copied):
    assert copied.sync().ok
    engine = copied.workspace.engine("cloud")
    decorate(engine, tag=True, cluster=True)
    assert copied.build(KEY, full_refresh=True).ok
    assert_decorated(engine, tag=True, cluster=True)
    copied.sql("local", "ALTER TABLE orders ADD COLUMN day DATE DEFAULT '2024-01-01'")
    assert copied.sync().ok
    assert_decorated(engine, tag=True, cluster=True)

    engine.execute("DROP TABLE mart.t; CREATE TABLE mart.t (id INT64, day DATE) PARTITION BY day")
    assert copied.sync().ok
    assert (table_of(engine).time_partitioning.field, table_of(engine).num_rows) == ("day", 5)
    engine.execute(POLICY)
    assert copied.build(KEY, full_refresh=True).ok
    assert has_row_policy(engine) and table_of(engine).num_rows == 5


# What it costs


def jobs_of(proxy, run):
    """The kind of each job that `run` starts."""
    proxy.requests.clear()
    report = run()
    assert report.ok and report.built, report.failed
    started = [request for request in proxy.seen(ANY_JOB) if "upload/" not in request or "POST" in request]
    return sorted("load" if "/upload/" in job else "copy" if '"copy":' in job else "query" for job in started)


def test_a_transfer_takes_three_jobs(copied, proxy):
    assert jobs_of(proxy, copied.sync) == ["load", "load", "query", "query"]  # one load is the first fold
    copied.sql("local", "INSERT INTO orders VALUES (7, 1); DELETE FROM orders WHERE id = 1")
    assert jobs_of(proxy, copied.sync) == ["load", "query", "query"]
    assert jobs_of(proxy, lambda: copied.build(KEY, full_refresh=True)) == ["load", "query", "query"]


@pytest.mark.parametrize("tool", ["dbt"])
def test_a_run_adds_at_most_one_job_to_those_of_its_models(shop, proxy, monkeypatch):
    monkeypatch.setattr("pipelines.state.recorder._BILLED_FLUSH_SECONDS", 0)
    model = "{{ config(materialized='table') }} select * from {{ source('raw', 'orders') }}"
    shop.define("table", checked=False).project.write({f"shop/models/m{n}.sql": model for n in range(5)})
    assert jobs_of(proxy, shop.project.sync) == ["load", *["query"] * 6]
    shop.order(2, 20)
    assert jobs_of(proxy, shop.project.sync) == ["query"] * 6


@both_tools
@pytest.mark.parametrize(("kind", "jobs"), [("table", ["query"] * 2), ("incremental", ["query"] * 4)])
def test_what_checking_first_adds(shop, proxy, kind, jobs):
    """Without staging, the model and its check are one query each."""
    shop.define(kind, key=kind == "incremental").syncs()
    shop.order(2, 20)
    started = jobs_of(proxy, shop.project.sync)
    # With on_schema_change, dbt puts the rows in a temporary table before each of the two merges.
    assert started == ["copy", *jobs, *["query"] * 2 * (shop.tool == "dbt" and kind == "incremental")]


# The first contact


@both_tools
def test_the_sandbox_builds_tables_and_says_why_it_cannot_merge(project, settings, tool):
    shop = Shop(project, {**settings, "project": f"sandbox-{settings['project']}"}, tool)
    shop.define("table").syncs()
    shop.sql("CREATE OR REPLACE TABLE raw.orders AS SELECT 2 AS id, 20 AS amount")
    shop.syncs()
    assert shop.rows() == [(2, 20)]
    assert table_of(shop.engine).expires.timestamp() > time.time() + 59 * 86400
    assert not shop.syncs().built
    assert "free sandbox" in shop.define("incremental").project.sync().failed[KEY]
    hooked = shop.define("table", after="INSERT INTO raw.log VALUES (1)")
    assert hooked.project.sync().failed[KEY].count("free sandbox") == 1
    assert shop.define("view").project.build(KEY, full_refresh=True).ok


@both_tools
def test_new_datasets_are_made_where_the_sources_are(shop, proxy):
    client = shop.engine.api.client
    client.delete_dataset("raw", delete_contents=True)
    dataset = google.Dataset(f"{client.project}.raw")
    dataset.location = "europe-west2"
    client.create_dataset(dataset)
    shop.sql("CREATE TABLE raw.orders AS SELECT 1 AS id, 10 AS amount")
    shop.define("table").syncs()
    assert {client.get_dataset(name).location for name in ("mart", "pipelines_state")} == {"europe-west2"}
