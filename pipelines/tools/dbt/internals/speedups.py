"""The patches of dbt that only save time. `python -m benchmarks.dbt_patches` measures each."""

import re
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import agate
import mashumaro.jsonschema.schema
from dbt.plugins.manager import PluginManager
from dbt_common import behavior_flags
from dbt_common.clients import agate_helper, jinja
from dbt_common.events.base_types import BaseEvent
from jinja2 import Undefined
from jinja2.nodes import Template

from pipelines.core.turns import has_turn
from pipelines.tools.dbt.internals import lazy_context

_MOST_TEMPLATES = 20_000
_MOST_MACROS = 5_000
_MACRO = re.compile(r"\s*\{%-?\s*(macro|materialization|test|data_test)\s")
# These depend on a template's text alone, so all projects share them, and a reloaded project keeps them.
_compiled: dict[tuple[type, bool, str], CodeType] = {}
_parsed_macros: dict[tuple[type, str], Template] = {}
_stock_parse = jinja.MacroFuzzEnvironment.parse
_stock_plugin_modules = PluginManager.get_prefixed_modules
_stock_compile = jinja.MacroFuzzEnvironment.compile
_stock_type_tester = lru_cache(256)(agate_helper.build_type_tester)
_stock_default = mashumaro.jsonschema.schema._default
_stock_init_event = BaseEvent.__init__
_stock_get, _stock_set = BaseEvent.__getattr__, BaseEvent.__setattr__


def speedups() -> dict[str, dict[tuple[Any, str], Any]]:
    """The globals that each replaces."""
    return {
        "A context's macros and members are set up when they are read": lazy_context.PATCHES,
        "A template is compiled once": {(jinja.MacroFuzzEnvironment, "compile"): _compile_once},
        "A log event is encoded when it is read": {
            (BaseEvent, "__init__"): _init_event,
            (BaseEvent, "__getattr__"): _after_encoding(_stock_get),
            (BaseEvent, "__setattr__"): _after_encoding(_stock_set),
        },
        "Query results share their date parsers": {
            (agate_helper, "build_type_tester"): _type_tester,
            (agate_helper, "empty_table"): partial(agate.Table, (), column_types=()),
        },
    }


def startup_speedups() -> dict[tuple[Any, str], Any]:
    """These save time once in a process, which is much of a short command's."""
    return {
        (mashumaro.jsonschema.schema, "_default"): _serialized_default,
        (behavior_flags.BehaviorFlagRendered, "_default_source"): staticmethod(_flags_module),
    }


def parse_speedups() -> dict[tuple[Any, str], Any]:
    """These save time whenever a project is loaded."""
    return {
        (jinja.MacroFuzzEnvironment, "parse"): _parse_macro_once,
        (PluginManager, "get_prefixed_modules"): staticmethod(lambda: _plugin_modules(tuple(sys.path))),
    }


def _parse_macro_once(self: jinja.MacroFuzzEnvironment, source: str, *arguments: Any, **options: Any) -> Any:
    """dbt would parse each macro twice for each project, its own hundreds too. It only reads the tree."""
    if arguments or options or not _MACRO.match(source):
        return _stock_parse(self, source, *arguments, **options)
    if len(_parsed_macros) > _MOST_MACROS:
        _parsed_macros.clear()
    key = type(self), source
    return _parsed_macros.get(key) or _parsed_macros.setdefault(key, _stock_parse(self, source))


@lru_cache(1)
def _plugin_modules(search_path: tuple[str, ...]) -> dict[str, Any]:
    """dbt would list every installed module at each invocation."""
    return _stock_plugin_modules()


def _serialized_default(field_type: Any, value: Any, config: Any) -> Any:
    """To put a field's default into one of dbt's JSON schemas, mashumaro would compile a class."""
    is_plain = value is None or type(value) in (bool, int, str)
    return value if is_plain else _stock_default(field_type, value, config)


def _flags_module() -> str:
    """The module that sets up a behaviour flag. dbt would look up the file of every loaded module."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"] == behavior_flags.__name__:
        frame = frame.f_back
    return frame.f_globals["__name__"]


def _compile_once(self: jinja.MacroFuzzEnvironment, source: Any, *arguments: Any, **options: Any) -> Any:
    """dbt would compile a model's template again at every run."""
    if arguments or options or not isinstance(source, str):
        return _stock_compile(self, source, *arguments, **options)
    if len(_compiled) > _MOST_TEMPLATES:
        _compiled.clear()
    # Jinja works out constants as it compiles, and while dbt parses, an undefined value is no error.
    key = type(self), self.undefined is Undefined, source
    return _compiled.get(key) or _compiled.setdefault(key, _stock_compile(self, source))


def _init_event(self: BaseEvent, *arguments: Any, **fields: Any) -> None:
    """dbt would encode several events for each statement, and few are ever shown."""
    if has_turn():
        vars(self)["_unencoded"] = arguments, fields
    else:  # these patches may be gone by the time that the event is read
        _stock_init_event(self, *arguments, **fields)


def _after_encoding(method: Callable[..., Any]) -> Callable[..., Any]:
    def encode_first(self: BaseEvent, *given: Any) -> Any:
        if unencoded := vars(self).pop("_unencoded", None):
            _stock_init_event(self, *unencoded[0], **unencoded[1])
        return method(self, *given)

    return encode_first


def _type_tester(text_columns: Iterable[str], string_null_values: Iterable[str] = ("null", "")) -> Any:
    return _stock_type_tester(frozenset(text_columns), tuple(string_null_values))
