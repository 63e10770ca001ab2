"""Fails when one of dbt's private APIs that we replace or call moves."""

import inspect
import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import dbt.mp_context
import dbt.parser.read_files
import pytest
from dbt.adapters.base import BaseAdapter
from dbt.adapters.bigquery.connections import BigQueryConnectionManager
from dbt.adapters.duckdb.connections import DuckDBConnectionManager
from dbt.adapters.duckdb.environments import local
from dbt.adapters.duckdb.impl import DuckDBAdapter
from dbt.adapters.factory import AdapterContainer
from dbt.adapters.postgres.impl import PostgresAdapter
from dbt.config.profile import Profile
from dbt.context.macros import MacroNamespace
from dbt.context.manifest import ManifestContext
from dbt.contracts.graph.nodes import ParsedNode
from dbt.parser.manifest import ManifestLoader
from dbt.task.build import BuildTask
from dbt.task.run import MicrobatchModelRunner
from dbt.version import __version__
from dbt_common.clients import jinja
from jinja2 import Environment
from packaging.requirements import Requirement

from pipelines.engines.duckdb.dbt_internals import OVERRIDES
from pipelines.engines.postgres.dbt_internals import OVERRIDES as POSTGRES
from pipelines.tools.dbt.internals.patches import project_globals, swapped_in

ROOT = Path(__file__).parents[3]


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_the_private_apis_are_where_we_expect():
    assert __version__.startswith("1.11.")
    assert "load_file_contents(" in inspect.getsource(dbt.parser.read_files.load_source_file)
    assert "_MP_CONTEXT" in inspect.getsource(dbt.mp_context.get_mp_context)
    assert "self.checkpoint()" in inspect.getsource(local.LocalEnvironment.close)
    assert "dct.update(self.namespace)" in inspect.getsource(ManifestContext)
    assert "self._search_order()" in inspect.getsource(MacroNamespace.__getitem__)
    assert "self.write_manifest_for_partial_parse()" in inspect.getsource(ManifestLoader)
    assert "write_file(" in inspect.getsource(ParsedNode.write_node)
    assert parameters(BaseAdapter.list_relations) == ["self", "database", "schema"]
    assert "self.namespace = self._build_namespace()" in inspect.getsource(ManifestContext)
    assert parameters(Profile._credentials_from_profile) == ["profile", "profile_name", "target_name"]
    assert parameters(BuildTask.safe_run_hooks) == ["self", "adapter", "hook_type", "extra_context"]
    assert parameters(BuildTask.create_schemas) == ["self", "adapter", "required_schemas"]
    assert parameters(MicrobatchModelRunner.set_pool) == ["self", "pool"]
    assert "self.compile(source)" in inspect.getsource(Environment.from_string)
    assert "env.from_string(" in inspect.getsource(jinja.get_template)
    assert "adapter_type(config, mp_context)" in inspect.getsource(AdapterContainer.register_adapter)
    assert "cls._ENV = environments.create(" in inspect.getsource(DuckDBConnectionManager.open)
    assert "self.get_labels_from_query_comment()" in inspect.getsource(BigQueryConnectionManager.raw_execute)
    assert "self.jobs_by_thread" in inspect.getsource(BigQueryConnectionManager.cancel_open)


@pytest.mark.parametrize(("overrides", "stock"), [(OVERRIDES, DuckDBAdapter), (POSTGRES, PostgresAdapter)])
def test_each_override_of_an_adapter_still_overrides_something(overrides, stock):
    methods = [name for name in dir(overrides.mixin) if not name.startswith(("_", "find_relations"))]
    assert "LazyHandle(self.open)" in inspect.getsource(stock.ConnectionManager.set_connection_name)
    assert methods and [name for name in methods if not hasattr(stock, name)] == []
    assert parameters(stock.get_relation) == ["self", "database", "schema", "identifier"]
    assert parameters(stock._make_match) == ["self", "relations_list", "database", "schema", "identifier"]


def test_each_patch_has_a_target_and_is_undone_after_an_error():
    patches = project_globals() | OVERRIDES.patches

    def current():
        return {
            (owner, name): (inspect.getattr_static(owner, name), name in vars(owner))
            for owner, name in patches
        }

    before = current()
    with pytest.raises(ZeroDivisionError), swapped_in(patches):
        assert all(value is patches[target] for target, (value, _) in current().items())
        raise ZeroDivisionError
    assert current() == before


@pytest.mark.parametrize("package", ["core", "common", "adapters", "duckdb", "bigquery", "risingwave"])
def test_what_we_patch_is_pinned_to_its_minor_version(package):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = map(Requirement, [*project["dependencies"], *project["optional-dependencies"].get(package, ())])
    (allowed,) = (each.specifier for each in listed if each.name == f"dbt-{package}")
    installed = version(f"dbt-{package}")
    major, minor = map(int, installed.split(".")[:2])
    assert installed in allowed
    assert f"{major}.{minor + 1}" not in allowed and f"{major}.{minor - 1}.99" not in allowed


def test_only_the_internals_import_dbt():
    importers = [
        file
        for file in (ROOT / "pipelines").rglob("*.py")
        if re.search(r"^\s*(from|import) dbt(_common)?\b", file.read_text(), re.MULTILINE)
    ]
    assert importers
    assert [
        file for file in importers if file.parent.name != "internals" and file.stem != "dbt_internals"
    ] == []
