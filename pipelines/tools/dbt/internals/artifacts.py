"""A run's `manifest.json` and `run_results.json`, made with dbt's own classes."""

import json
import sys
import uuid
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from dbt.artifacts.schemas.results import RunStatus, TestStatus
from dbt.artifacts.schemas.run import RunResult, RunResultsArtifact
from dbt_common.utils.encoding import JSONEncoder

from pipelines.core.graph import Check, Graph
from pipelines.core.report import Report
from pipelines.tools.dbt.internals.invocation import manifest_json, no_project
from pipelines.tools.dbt.internals.runner import NodeRunner
from pipelines.tools.dbt.project import DbtProject
from pipelines.tools.dbt.redaction import without_secrets


def artifact_files(
    project: DbtProject, runner: NodeRunner, graph: Graph, report: Report, command: str, seconds: float
) -> dict[str, bytes]:
    """Each file's content, by its name. The manifest has the physical names that `runner` was made for."""
    results = list(_results(project, runner, graph, report))
    now = datetime.now(UTC)
    arguments = {
        "which": "test" if command == "check" else "build",
        "invocation_command": " ".join(["pipelines", *sys.argv[1:]]),
        "target": project.settings.target,
        "vars": project.settings.vars,
    }
    with no_project():
        artifact = RunResultsArtifact.from_execution_results(
            results, seconds, now.replace(tzinfo=None), arguments
        )
        run_results = artifact.to_dict(omit_none=False)
    manifest = manifest_json(runner.manifest)
    for result in run_results["results"]:
        if result["compiled_code"] and (node := manifest["nodes"].get(result["unique_id"])):
            node.update(compiled=True, compiled_code=result["compiled_code"])
    invocation = {  # catalogs join the two files on it
        "invocation_id": str(uuid.uuid4()),
        "invocation_started_at": f"{now - timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S.%fZ}",
        "generated_at": run_results["metadata"]["generated_at"],
    }
    files = {"manifest.json": manifest, "run_results.json": run_results}
    for content in files.values():
        content["metadata"].update(invocation)
    return {
        name: json.dumps(without_secrets(content, project.reads_secret), cls=JSONEncoder).encode()
        for name, content in files.items()
    }


def _results(project: DbtProject, runner: NodeRunner, graph: Graph, report: Report) -> Iterator[RunResult]:
    """The report says how each step ended. dbt's last result for it adds the timing and the SQL."""
    by_dbt = {result.node.unique_id: result for results in project.results or () for result in results}
    yield from (result for result in by_dbt.values() if result.node.resource_type == "operation")
    for id_ in dict.fromkeys([*report.built, *report.checks, *report.failed, *report.held]):
        step = graph.nodes.get(id_) or graph.checks.get(id_)
        if not step or step.project != project.name or step.native_id.startswith("source."):
            continue
        if node := runner.nodes.get(step.native_id):
            result = by_dbt.get(step.native_id) or RunResult.from_node(node, RunStatus.Success, None)
            result = replace(result, **_outcome(id_, isinstance(step, Check), report))
            if hasattr(node, "relation_name"):  # it may have been built under another name, and then renamed
                result.node.relation_name = node.relation_name
            yield result


def _outcome(id_: str, is_check: bool, report: Report) -> dict[str, Any]:
    if id_ in report.failed:
        return {"status": RunStatus.Error, "message": report.failed[id_]}
    if id_ in report.held:
        return {"status": RunStatus.Skipped, "message": f"Held back by {report.held[id_]}."}
    if not is_check:
        return {"status": RunStatus.Success}
    ran = report.checks[id_]
    failed = TestStatus.Error if ran.verdict.errored else TestStatus.Fail if ran.is_error else TestStatus.Warn
    return {
        "status": TestStatus.Pass if ran.verdict.passed else failed,
        "message": ran.verdict.message or None,
    }
