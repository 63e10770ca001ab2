"""The patches that only save time leave dbt's results as they were."""

import datetime

import pytest
from dbt.clients.jinja import MacroGenerator, get_rendered
from dbt.context.providers import generate_runtime_model_context
from dbt.contracts.graph.model_config import ModelConfig
from dbt.contracts.graph.unparsed import UnparsedModelUpdate
from dbt_common.behavior_flags import Behavior
from dbt_common.clients import agate_helper
from dbt_common.events.types import Note
from dbt_common.exceptions import CompilationError
from mashumaro.jsonschema import build_json_schema

from pipelines.tools.dbt.internals.patches import project_globals, swapped_in
from pipelines.tools.dbt.internals.speedups import speedups
from tests.support.project import Project


def macro(name, body):
    return f"{{% macro {name}() %}}{body}{{% endmacro %}}"


FILES = {
    "pipelines.toml": '[engines.db]\ntype = "duckdb"\n[projects.p]\npath = "p"\nengine = "db"\n',
    "p/dbt_project.yml": 'name: p\nprofile: p\nvars:\n  nested: "{{ shared() }}"\n',
    "p/macros/own.sql": macro("shared", "root")
    + macro("default__greeting", "overridden")
    + macro("current_timestamp", "mine"),
    "p/dbt_packages/kit/dbt_project.yml": "name: kit\n",
    "p/dbt_packages/kit/macros/kit.sql": macro("shared", "kit")
    + macro("greeting", "{{ adapter.dispatch('greeting', 'kit')() }}")
    + macro("default__greeting", "stock"),
    "p/dbt_packages/kit/models/theirs.sql": "select '{{ shared() }} {{ p.shared() }}' as said",
    "p/models/ours.sql": "select '{{ shared() }} {{ kit.shared() }} {{ kit.greeting() }} {{ var('nested') }} "
    "{{ context.get('shared')() }} {{ (kit.values() | list)[0]() }} {{ dict(**kit).shared() }} "
    "{{ kit.copy().pop('shared')() }} {{ kit.get('absent', 'none') }} {{ current_timestamp() }}' as said",
}


def described(value):
    if isinstance(value, MacroGenerator):
        return value.macro.unique_id, value.node.unique_id
    if isinstance(value, dict) and any(isinstance(each, MacroGenerator) for each in value.values()):
        return {name: described(each) for name, each in value.items() if name != "context"}
    if isinstance(value, dict) and "env_var" in value:  # `builtins`
        return {name: type(each).__name__ for name, each in value.items()}
    return type(value).__name__


def test_a_context_has_the_macros_that_dbt_would_give_it(tmp_path):
    project = Project(tmp_path).write(FILES)
    assert project.sync().ok
    assert project.sql("db", "from ours union all from theirs") == [
        {"said": "root kit overridden root root kit kit kit none mine"},
        {"said": "kit root"},
    ]
    runner = project.workspace.project("p").last_runner[1]
    invocation = runner.invocation

    def contexts():
        with invocation.active():
            nodes = runner.manifest.nodes.values()
            return [
                described(generate_runtime_model_context(n, invocation.config, runner.manifest))
                for n in nodes
            ]

    def rendered():
        names = [
            "this",
            "target",
            "flags.FULL_REFRESH",
            "invocation_args_dict",
            "modules.re",
            "exceptions|list",
        ]
        template = "".join(f"{{{{ {name} }}}} {{{{ builtins.{name} }}}}" for name in names)
        with invocation.active():
            node = runner.nodes["model.p.ours"]
            return get_rendered(
                template, generate_runtime_model_context(node, invocation.config, runner.manifest)
            )

    patched, text = contexts(), rendered()
    for targets in speedups().values():
        for target in targets:
            del invocation._globals[target]
    assert len(patched[0]) > 400 and patched == contexts()
    assert '"main"."ours"' in text and text == rendered()


def test_events_and_query_results_are_as_dbt_makes_them():
    rows = [{"n": 1, "text": "005", "day": datetime.date(2024, 1, 2), "blank": ""}]

    def made():
        table, changed = agate_helper.table_from_data_flat(rows, list(rows[0])), Note(msg="before")
        changed.msg = "after"
        events = Note(msg="hello").to_dict(), changed.message()
        return (
            events,
            tuple(table.rows[0]),
            list(map(type, table.column_types)),
            len(agate_helper.empty_table()),
        )

    with swapped_in(project_globals()):
        patched = made()
    assert patched == made()
    assert patched[:2] == (({"msg": "hello"}, "after"), (1, "005", datetime.date(2024, 1, 2), ""))


def test_schemas_and_behaviour_flags_are_as_dbt_makes_them():
    def made():
        flag = Behavior([{"name": "new", "default": True, "description": "It is new."}], {}).new
        schemas = [build_json_schema(each).to_dict() for each in (ModelConfig, UnparsedModelUpdate)]
        return flag._behavior_change_event.flag_source, schemas

    with swapped_in(project_globals()):
        patched = made()
    assert patched == made()
    assert patched[0] == __name__


def test_a_macro_that_two_projects_share_depends_on_each_ones_own_macros(tmp_path):
    outer = macro("outer", "{{ inner() }}")
    for name, inner, calls in (("one", "1", []), ("two", "{{ dbt.type_int() }}", ["macro.dbt.type_int"])):
        files = {
            "pipelines.toml": FILES["pipelines.toml"],
            "p/dbt_project.yml": f"name: {name}\nprofile: p\n",
            "p/macros/own.sql": outer + macro("inner", inner),
        }
        macros = Project(tmp_path / name).write(files).workspace.project("p").manifest().macros
        assert macros[f"macro.{name}.outer"].depends_on.macros == [f"macro.{name}.inner"]
        assert macros[f"macro.{name}.inner"].depends_on.macros == calls


def test_a_template_that_was_compiled_for_parsing_still_fails_when_it_runs():
    template = "{{ {'a': 1}.b.c }}"
    with swapped_in(project_globals()):
        assert get_rendered(template, {}, capture_macros=True) == ""
        with pytest.raises(CompilationError, match="no attribute 'b'"):
            get_rendered(template, {})
