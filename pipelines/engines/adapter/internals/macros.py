"""An adapter's own macros, callable with no dbt project. Each is compiled when it is first called."""

import datetime
import itertools
import json
import re
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from dbt.include.global_project import PACKAGE_PATH
from dbt_common.clients.jinja import CallableMacroGenerator, extract_toplevel_blocks
from dbt_common.exceptions import DbtDatabaseError, DbtRuntimeError, MacroReturn
from dbt_common.utils import AttrDict

from pipelines.engines.adapter.internals.profile import plugin_of

_DEFINITION = re.compile(r"\{%-?\s*macro\s+(\w+)")


def _lineage(adapter: str) -> Iterator[str]:
    """An adapter, and then those whose macros it inherits."""
    yield adapter
    for parent in plugin_of(adapter).dependencies:
        yield from _lineage(parent)


@cache
def _files(adapter: str) -> dict[str, Path]:
    """The file that defines each macro."""
    folders = [PACKAGE_PATH, *(plugin_of(each).include_path for each in reversed([*_lineage(adapter)]))]
    files = (file for folder in folders for file in sorted(Path(folder, "macros").rglob("*.sql")))
    return {name: file for file in files for name in _DEFINITION.findall(file.read_text(encoding="utf-8"))}


@cache
def _macros_in(file: Path) -> dict[str, Any]:
    kinds = {"macro", "materialization", "test", "data_test"}
    blocks: Any = extract_toplevel_blocks(file.read_text(encoding="utf-8"), kinds, collect_raw_data=False)
    about = {"resource_type": "macro", "original_file_path": file.name}  # for dbt's error messages
    return {b.block_name: SimpleNamespace(name=b.block_name, macro_sql=b.full_block, **about) for b in blocks}


def _return(value: Any) -> NoReturn:
    raise MacroReturn(value)


def _fail(kind: type[Exception], message: str, *_: Any) -> NoReturn:
    raise kind(message)


def _default(name: str, default: Any = None, **_: Any) -> Any:
    return default


def _nothing(*_: Any, **__: Any) -> str:
    return ""


class _AdapterInJinja:
    """`adapter`, with the members that dbt-core adds to it."""

    def __init__(self, adapter: Any, dispatch: Callable[..., Any]) -> None:
        self._adapter = adapter
        self.dispatch = dispatch
        self.commit = adapter.commit_if_has_connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)


class Macros:
    """The macro resolver of one adapter, and the Jinja context that its macros run in."""

    def __init__(self, adapter: Any, target: dict[str, Any]) -> None:
        self._files = _files(adapter.type())
        self._prefixes = [*_lineage(adapter.type()), "default"]
        self._thread = threading.local()
        callables = {name: partial(self._call, name) for name in self._files}
        raises = partial(_fail, DbtRuntimeError)
        self._context = {
            **callables,
            "dbt": callables,
            "adapter": _AdapterInJinja(adapter, self._dispatch),
            "api": {"Relation": adapter.Relation, "Column": adapter.Column},
            "target": target,
            "execute": True,
            "return": _return,
            "store_result": self._store_result,
            "load_result": lambda name: vars(self._thread).pop(name, None),
            "exceptions": {
                "raise_compiler_error": raises,
                "raise_not_implemented": raises,
                "raise_database_error": partial(_fail, DbtDatabaseError),
                "warn": _nothing,
            },
            "modules": {"datetime": datetime, "itertools": itertools, "re": re},
            "config": SimpleNamespace(get=_default),
            "var": _default,
            "flags": {},
            "model": {},
            "log": _nothing,
            "fromjson": json.loads,
            "tojson": json.dumps,
            "zip": zip,
        }
        adapter.set_macro_resolver(self)
        adapter.set_macro_context_generator(lambda *_: dict(self._context))

    def find_macro_by_name(self, name: str, *_: object) -> Any:
        return _macros_in(self._files[name]).get(name) if name in self._files else None

    def _call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        return CallableMacroGenerator(self.find_macro_by_name(name), self._context)(*arguments, **options)

    def _dispatch(self, macro_name: str, *_: Any, **__: Any) -> Any:
        for name in (f"{prefix}__{macro_name}" for prefix in self._prefixes):
            if name in self._files:
                return self._context[name]
        raise DbtRuntimeError(f"The adapter has no macro named {macro_name}.")

    def _store_result(self, name: str, response: Any, agate_table: Any = None) -> str:
        rows = [row.values() for row in agate_table.rows] if agate_table is not None else []
        vars(self._thread)[name] = AttrDict(response=response, data=rows, table=agate_table)
        return ""

    def sql(self, name: str, *arguments: Any) -> str:
        """What one of the cross-database macros gives, such as `hash` or `type_string`."""
        return str(self._call(name, *arguments)).strip()
