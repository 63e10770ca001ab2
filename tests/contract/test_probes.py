"""The probes of `pipelines debug --deep`, on every engine."""

import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from pipelines.probes import signals
from pipelines.probes.suite import PROBES, run_probes
from tests.contract.harness import Database, every_type
from tests.engines.bigquery.proxy import ANY_JOB, Proxy
from tests.support.samples import install_dataform_core
from tests.support.servers import database, is_real_service, open_engine


@pytest.fixture(scope="module", params=every_type("probes"))
def probed(request, tmp_path_factory):
    """The database, each probe's result by name, and the schemas that the probes created."""
    folder = tmp_path_factory.mktemp("probes")
    install_dataform_core(folder)
    with ExitStack() as stack:
        table, proxy = stack.enter_context(database(request.param, folder)), None
        if request.param == "bigquery" and not is_real_service("bigquery"):
            proxy = stack.enter_context(Proxy(table["api_endpoint"]))
            table = {**table, "api_endpoint": proxy.endpoint}
        db = Database(table, open_engine(table), f"contract_{uuid.uuid4().hex[:8]}", folder)
        stack.callback(db.clean_up)
        db.engine.query("SELECT 1")  # creates a local engine's file
        before = db.engine.schemas()
        results = {result.name: result for result in run_probes(db)}
        yield SimpleNamespace(db=db, results=results, created=db.engine.schemas() - before, proxy=proxy)


@pytest.mark.parametrize("name", [probe.name for probe in PROBES])
def test_the_probe_passes(probed, name):
    db, results = probed.db, probed.results
    applies = db.engine.capabilities.runs_sqlx or not name.startswith("SQLX")
    assert results[name].status == ("passed" if applies else "not_applicable"), results[name].detail


def test_the_probes_write_only_to_their_own_schemas(probed):
    db, created = probed.db, probed.created
    temporary = {name for name in created if name.startswith(("pg_temp_", "pg_toast_temp_"))}
    assert created - temporary == {db.schema, db.state_schema}


def test_the_probes_cost_no_more_than_the_manual_says(probed):
    if not probed.proxy:
        pytest.skip("only the jobs on BigQuery's emulator are counted")
    jobs = [job["configuration"] for job in probed.proxy.jobs()]
    # A query is billed at least 10 MB for each table that it reads. This counts every mention of a table.
    tables = [max(1, job["query"]["query"].count(probed.db.schema)) for job in jobs if "query" in job]
    assert 0 < 10 * sum(tables) <= 3000
    assert len(probed.proxy.seen(ANY_JOB)) <= 190  # the command's own claim takes a few more


def test_the_signal_moves_with_every_write_of_a_transfer_and_only_then(db):
    signals.unchanged(db)
    for kind in signals.WRITES:
        signals.after(kind, db, in_bulk=True)
    signals.unchanged(db)
    assert len(set(db.signals.values())) == 1 + sum(map(len, signals.WRITES.values()))
