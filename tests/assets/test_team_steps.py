"""How a team's own steps are recorded and shown, with no SQL project beside them."""

from textwrap import dedent

import dagster as dg
import pytest

from pipelines import load_definitions
from pipelines.assets.run_report import RunReport
from pipelines.core.errors import UsageError
from tests.assets.test_status import shown_as_failed
from tests.assets.test_team_module import calls, plan, sync
from tests.support.samples import DUCKDB

HEADER = """
import os
import dagster as dg

def note(name):
    with open("calls.txt", "a") as calls:
        calls.write(f"{name} ")
"""


def define(project, text):
    return project.write(
        {"pipelines.toml": 'definitions = "mine"\n' + DUCKDB, "mine.py": HEADER + dedent(text)}
    )


def test_assets_of_one_function_that_read_each_other_are_up_to_date_after_it(project):
    defs = """
        @dg.multi_asset(specs=[dg.AssetSpec("a"), dg.AssetSpec("b", deps=["a"])])
        def chain():
            for key in "ab":
                yield dg.MaterializeResult(asset_key=key)

        defs = dg.Definitions([chain])
    """
    assert (list(sync(define(project, defs)).built), plan(project)) == (["a", "b"], {})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_source_asset_is_loaded_by_its_own_io_manager(project):
    defs = """
        class Reader(dg.ConfigurableIOManager):
            def handle_output(self, context, value): ...

            def load_input(self, context):
                return context.upstream_output.definition_metadata["value"]

        @dg.asset
        def copy(given):
            note(given)

        given = dg.SourceAsset("given", io_manager_key="reader", metadata={"value": 7})
        defs = dg.Definitions([given, copy], resources={"reader": Reader()})
    """
    assert (sync(define(project, defs)).ok, calls(project)) == (True, ["7"])


def test_a_resource_that_cannot_start_fails_only_what_uses_it(project):
    defs = """
        class Api(dg.ConfigurableResource):
            token: str

            def setup_for_execution(self, context):
                raise ConnectionError("the API is down")

        @dg.resource(required_resource_keys={"api"})
        def client(context):
            return context.resources.api.token

        @dg.asset(required_resource_keys={"client"})
        def fetched(): ...

        @dg.asset
        def apart(): ...

        defs = dg.Definitions([fetched, apart], resources={"api": Api(token="x"), "client": client})
    """
    report = sync(define(project, defs))
    assert (list(report.built), list(report.failed)) == (["apart"], ["fetched"])
    assert report.failed["fetched"].endswith("ConnectionError: the API is down")
    with pytest.raises(UsageError, match=r'(?s)"NOT_SET" which is not set.*environment.$'):
        sync(define(project, defs.replace('"x"', 'dg.EnvVar("NOT_SET")')))


@pytest.mark.parametrize(("severity", "is_ok"), [("ERROR", False), ("WARN", True)])
def test_a_check_that_is_not_blocking_counts_by_its_severity_and_holds_nothing_back(project, severity, is_ok):
    defs = f"""
        @dg.asset
        def first(): ...

        @dg.asset_check(asset=first)
        def sound():
            return dg.AssetCheckResult(passed=False, severity=dg.AssetCheckSeverity.{severity})

        @dg.asset(deps=[first])
        def second(): ...

        defs = dg.Definitions([first, second], asset_checks=[sound])
    """
    report = sync(define(project, defs))
    assert (report.ok, list(report.built), report.held) == (is_ok, ["first", "second"], {})
    assert [step.id for step in plan(project)] == ([] if is_ok else ["first:sound"])


def test_a_failing_asset_is_one_alert_and_its_readers_wait(project):
    defs = """
        def hook(kind):
            return getattr(dg, f"{kind}_hook")(name=kind)(lambda context: None)

        @dg.asset(hooks={hook("failure"), hook("success")}, retry_policy=dg.RetryPolicy(max_retries=1))
        def first():
            note("first")
            if not os.path.exists("fixed"):
                raise ValueError("no")

        @dg.asset(deps=[first])
        def second():
            note("second")

        defs = dg.Definitions([first, second])
    """
    instance, keys = dg.DagsterInstance.ephemeral(), [dg.AssetKey("first"), dg.AssetKey("second")]

    def run(text):
        job = load_definitions(define(project, text).root).resolve_implicit_global_asset_job_def()
        result = job.execute_in_process(
            instance=instance, raise_on_error=False, tags={"pipelines/automatic": "true"}
        )
        report = RunReport(project.workspace.graph)
        for event in result.all_events:
            report.read(job, event)
        hooks = [event.message for event in result.all_events if event.event_type_value == "HOOK_COMPLETED"]
        assert list(report.whole([]).failed) == ["first"] * (not (project.root / "fixed").exists())
        return result.success, len(hooks), calls(project), [shown_as_failed(instance, key) for key in keys]

    assert run(defs) == (False, 1, ["first", "first"], [True, False])
    [said] = instance.fetch_observations(keys[1], limit=9).records
    assert said.asset_observation.description == "Held back. It waits for first to be built."
    assert run(defs) == (True, 0, ["first", "first"], [True, False])
    assert run(defs.replace('"no"', '"still no"')) == (False, 1, ["first", "first"], [True, False])
    project.write({"fixed": ""})
    assert run(defs) == (True, 1, ["first", "second"], [False, False])
