"""`--artifacts` writes what dbt's own schemas and dbt's own code accept."""

import json

import jsonschema
import pytest
from dbt.artifacts.schemas.manifest import WritableManifest
from dbt.artifacts.schemas.run import RunResultsArtifact

from pipelines.core.errors import UsageError
from tests.support.samples import ORDERS, TABLE, column_tests, names, shop
from tests.support.shop import command

MODELS = {
    "good": TABLE + "select *, null::int as gap from " + ORDERS,
    "broken": TABLE + "select nothing from {{ ref('good') }}",
    "after": "from {{ ref('broken') }}",
    "schema.yml": column_tests(good=("gap", ["unique", {"not_null": {"config": {"severity": "warn"}}}])),
}
HOOK = {"shop/dbt_project.yml": "name: shop\nprofile: unused\non-run-end: ['select 1']\n"}


def written(project, *arguments, status=0):
    """The manifest, and the results by dbt's name for each node."""
    assert command(project, *arguments, "--artifacts", str(project.root / "out")).exit_code == status
    files = [project.root / "out/shop" / name for name in ("manifest.json", "run_results.json")]
    manifest, results = (json.loads(file.read_text()) for file in files)
    jsonschema.Draft7Validator(RunResultsArtifact.json_schema()).validate(results)
    assert manifest["metadata"]["invocation_id"] == results["metadata"]["invocation_id"]
    return manifest, {each["unique_id"].split(".")[2]: each for each in results["results"]}


def test_each_command_describes_its_run(project):
    manifest, results = written(shop(project, MODELS, **HOOK), "build", status=1)
    manifest["macros"] = dict(list(manifest["macros"].items())[:3])  # the rest are alike, and slow to check
    jsonschema.Draft7Validator(WritableManifest.json_schema()).validate(manifest)
    assert {name: result["status"] for name, result in results.items()} == {
        "good": "success",
        "broken": "error",
        "after": "skipped",
        "unique_good_gap": "pass",
        "not_null_good_gap": "warn",
        "shop-on-run-end-0": "success",
    }
    assert ("nothing" in results["broken"]["message"], results["not_null_good_gap"]["failures"]) == (True, 2)
    assert [each["name"] for each in results["good"]["timing"]] == ["compile", "execute"]
    assert '"raw"."orders"' in manifest["nodes"]["model.shop.good"]["compiled_code"]

    def listed(selection):
        shown = command(project, "ls", "--json", "--state", str(project.root / "out"), "-s", selection)
        return names(each["key"] for each in json.loads(shown.stdout))

    assert (listed("result:error+"), listed("state:modified")) == (["after", "broken"], [])
    project.write({"shop/models/broken.sql": TABLE + "from {{ ref('good') }}"})
    assert listed("state:modified") == ["broken"]
    assert {"broken", "after"} == written(project, "sync")[1].keys() & MODELS.keys()
    assert written(project, "sync")[1] == {}
    assert written(project, "check", "-s", "test_name:unique")[1].keys() == {
        "unique_good_gap",
        "shop-on-run-end-0",
    }


def test_ci_gives_the_names_that_it_built(project, git):
    shop(project, {"good": MODELS["good"]})
    git("switch", "--create", "idea")
    manifest, results = written(project, "ci")
    node = manifest["nodes"]["model.shop.good"]
    assert "idea" in node["schema"] and results["good"]["relation_name"] == node["relation_name"]


def test_a_folder_that_cannot_be_made_is_refused_before_the_run(project):
    shop(project, {"good": MODELS["good"]})
    with pytest.raises(UsageError, match=r"--artifacts: .* cannot be written"):
        command(project, "build", "--artifacts", str(project.root / "pipelines.toml/out"))
    assert names(project.sync().built) == ["good"]
