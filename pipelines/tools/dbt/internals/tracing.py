"""The patches through which a `Trace` sees what Jinja reads. Without a trace, they only pass calls on."""

import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml
from dbt.clients.jinja import MacroGenerator
from dbt.compilation import Compiler
from dbt.context.base import Var
from dbt.context.manifest import ManifestContext
from dbt.context.providers import ModelContext, RuntimeConfigObject, RuntimeDatabaseWrapper

from pipelines.core.graph import Relation
from pipelines.core.implicit import ANY_KEY, Input, InputKind
from pipelines.tools.dbt.code_hashes import ONLY_DESCRIPTIVE
from pipelines.tools.dbt.definitions import GRAPH_SECTIONS
from pipelines.tools.dbt.trace import Trace

_stock_call = MacroGenerator.__call__
_stock_compile_node, _stock_compile_code = Compiler.compile_node, Compiler._compile_code
_stock_has_var = Var.has_var
_stock_lookup = RuntimeConfigObject._lookup
_stock_adapter_method = RuntimeDatabaseWrapper.__getattr__
_SEND_SQL = ("execute", "add_query", "get_column_schema_from_query")
_copying = threading.Lock()


class _Thread(threading.local):
    trace: Trace | None = None
    before_macro: Callable[[str, tuple[Any, ...], Mapping[str, Any]], None] | None = None
    in_adapter = False  # its own queries are part of the call that was noted


_thread = _Thread()


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    outer, _thread.trace = _thread.trace, trace
    try:
        yield
    finally:
        _thread.trace = outer


@contextmanager
def before_writing(call: Callable[[], None], *, in_transaction: bool) -> Iterator[None]:
    """Within `tracing`, makes a call once, after all that a model commits ahead of its main statement.

    If that is `in_transaction`, the call comes before the hooks that share it, whose locks could block it.
    """

    def before_macro(name: str, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
        is_main = name == "statement" and (arguments[0] if arguments else options.get("name")) == "main"
        begins = name == "run_hooks" and options.get("inside_transaction", all(arguments[1:]))
        if is_main or (in_transaction and begins):
            _thread.before_macro = None
            call()

    _thread.before_macro = before_macro
    try:
        yield
    finally:
        _thread.before_macro = None


class Watched(dict[Any, Any]):
    """A copy of `graph` or `model` that reports which keys are read.

    What it holds is copied when it is first read, so a macro's changes never reach the original.
    """

    def __init__(self, original: Mapping[Any, Any], path: tuple[str, ...] = ()) -> None:
        super().__init__(original)
        self._path = path
        self._uncopied = dict(original)

    def _note(self, key: object) -> None:
        if _thread.trace and self._path:
            _thread.trace.definition(*self._path, str(key))

    def __getitem__(self, key: Any) -> Any:
        self._note(key)
        with _copying:
            value = super().__getitem__(key)
            if type(value) in (dict, list) and self._uncopied.pop(key, None) is value:
                is_watched = type(value) is dict and (self._path or key in GRAPH_SECTIONS)
                value = self[key] = Watched(value, (*self._path, str(key))) if is_watched else deepcopy(value)
        return value

    def __contains__(self, key: object) -> bool:
        self._note(key)
        return super().__contains__(key)

    def __iter__(self) -> Iterator[Any]:
        self._note(ANY_KEY)
        return super().__iter__()

    def __len__(self) -> int:
        self._note(ANY_KEY)
        return super().__len__()

    def __bool__(self) -> bool:
        if len(self._path) > 2 or self._path[1:] == ():  # a whole node is never empty
            self._note(ANY_KEY)
        return super().__len__() > 0

    def keys(self) -> Any:
        self._note(ANY_KEY)
        return super().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def copy(self) -> dict[Any, Any]:
        return {key: self[key] for key in list(self)}

    def __eq__(self, other: object) -> bool:
        return self is other or self.copy() == other

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)

    get, setdefault = Mapping.get, MutableMapping.setdefault  # type: ignore[assignment]
    __hash__ = None

    def pop(self, key: Any, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)


yaml.SafeDumper.add_representer(Watched, lambda dumper, value: dumper.represent_dict(value.copy()))


def _model_context(self: ModelContext) -> dict[str, Any]:
    context = ManifestContext.to_dict(self)
    if trace := _thread.trace:
        env_var = context["env_var"]

        def noted_env_var(var: str, default: str | None = None) -> str:
            trace.definition("env", str(var))
            return env_var(var, default)

        context["env_var"] = noted_env_var
        context["model"] = Watched(context["model"], ("model", self.model.unique_id))
    return context


def _has_var(self: Var, var_name: str) -> bool:
    if _thread.trace:
        _thread.trace.definition("var", str(var_name))
    return _stock_has_var(self, var_name)


def _config_lookup(self: RuntimeConfigObject, name: str, *default: Any, **options: Any) -> Any:
    value = _stock_lookup(self, name, *default, **options)
    if (
        _thread.trace and name in ONLY_DESCRIPTIVE and hasattr(self.model, "config")
    ):  # the code hash has the rest
        path = ("model", self.model.unique_id, "config", name)
        _thread.trace.definition(*path)
        return Watched(value, path) if type(value) is dict else value
    return value


def _call_macro(self: MacroGenerator, /, *arguments: Any, **options: Any) -> Any:
    if not (trace := _thread.trace):
        return _stock_call(self, *arguments, **options)
    macro: Any = self.macro
    if _thread.before_macro:
        _thread.before_macro(macro.name, arguments, options)
    was_muted, was_in_hook = trace.is_muted, trace.in_hook
    if macro.name == "run_hooks":
        trace.in_hook, trace.appends = True, _appends(self.node)
    if macro.unique_id in trace.scope.code.macros:
        trace.is_muted = False
        trace.definition("macro", macro.unique_id)
        if trace.is_rendering:
            trace.macro_texts.append(macro.macro_sql)
    elif macro.name == "run_hooks":
        trace.is_muted = False
    elif not (trace.is_rendering or macro.name == "statement"):  # it renders its caller's block
        trace.is_muted = True
    try:
        return _stock_call(self, *arguments, **options)
    finally:
        trace.is_muted, trace.in_hook = was_muted, was_in_hook
        if macro.name == "statement":
            trace.forget_written_files()


def _appends(node: Any) -> bool:
    config = getattr(node, "config", {})
    strategy = config.get("incremental_strategy")
    merges = strategy == "microbatch" or (config.get("unique_key") and strategy != "append")
    return config.get("materialized") == "incremental" and not merges


def _compile_node(self: Compiler, node: Any, manifest: Any, *arguments: Any, **options: Any) -> Any:
    """Only a node's first rendering counts. Some engines go on to run it with SQL of their own."""
    trace = _thread.trace
    is_unit_test = node.resource_type == "unit_test"  # its inputs are fixed, and it has no table
    if not trace or trace.has_rendered or node.unique_id != trace.unique_id or is_unit_test:
        return _stock_compile_node(self, node, manifest, *arguments, **options)
    with rendering(trace, node):
        node = _stock_compile_node(self, node, manifest, *arguments, **options)
    trace.has_rendered = True
    for cte in node.extra_ctes:  # dbt renders an ephemeral model once, for its first reader
        for read in vars(manifest.nodes[cte.id]).get("implicit_inputs", ()):
            trace.add(read)
    if node.language == "sql":
        trace.compiled(node.compiled_code)
    else:
        trace.python(node.raw_code, Path(self.config.project_root))
    return node


@contextmanager
def rendering(trace: Trace, node: Any) -> Iterator[None]:
    trace.own_table, trace.is_rendering = Relation(node.schema, node.alias, node.database), True
    try:
        yield
    finally:
        trace.is_rendering = False


def _compile_code(self: Compiler, node: Any, *arguments: Any, **options: Any) -> Any:
    trace = _thread.trace
    if not (trace and trace.is_rendering):
        return _stock_compile_code(self, node, *arguments, **options)
    with trace.copying() as found:
        trace.macro_texts.clear()
        node = _stock_compile_code(self, node, *arguments, **options)
        note_clock(trace, node, node.compiled_code)
    vars(node)["implicit_inputs"] = found
    return node


def note_clock(trace: Trace, node: Any, sql: str) -> None:
    # The times in a windowed model's SQL are those of its window.
    is_windowed = node.config.get("incremental_strategy") == "microbatch" or getattr(node, "batch", None)
    if node.language == "sql" and not is_windowed:
        trace.clock_in_jinja("\n".join(dict.fromkeys([node.raw_code, *trace.macro_texts])), sql)


def noting(name: str, method: Any) -> Any:
    """One of the adapter's members as Jinja gets it."""
    trace = _thread.trace
    if (
        not trace
        or _thread.in_adapter
        or not (name in _SEND_SQL or (name in _LOOKUPS and trace.is_rendering))
    ):
        return method

    def noted(*arguments: Any, **options: Any) -> Any:
        sql = str(arguments[0] if arguments else options.get("sql")) if name in _SEND_SQL else ""
        if sql:
            trace.before_statement(sql)
        elif name in _LOOKUPS:
            _LOOKUPS[name](trace, *arguments, **options)
        _thread.in_adapter = True
        try:
            result = method(*arguments, **options)
        finally:
            _thread.in_adapter = False
        if sql:
            trace.after_statement(sql)
        return result

    return noted


def _note_relation(trace: Trace, database: str | None, schema: str, identifier: str) -> None:
    if schema and identifier:
        trace.table(InputKind.EXISTS, Relation(str(schema), str(identifier), database and str(database)))


def _note_columns(trace: Trace, *relations: Any, **named: Any) -> None:
    for each in (*relations, *named.values()):
        if getattr(each, "schema", None) and getattr(each, "identifier", None):
            trace.table(InputKind.COLUMNS, Relation(each.schema, each.identifier, each.database))


def _note_tables(trace: Trace, schema_relation: Any) -> None:
    trace.schema(schema_relation.schema, schema_relation.database)


def _note_schemas(trace: Trace, database: str | None, schema: str | None = None) -> None:
    trace.add(Input(InputKind.SCHEMAS, (str(schema),) if schema else (), True))


_LOOKUPS: dict[str, Callable[..., None]] = {
    "get_relation": _note_relation,
    "get_columns_in_relation": _note_columns,
    "get_missing_columns": _note_columns,
    "list_relations_without_caching": _note_tables,
    "list_schemas": _note_schemas,
    "check_schema_exists": _note_schemas,
}


PATCHES = {
    (ModelContext, "to_dict"): _model_context,
    (Var, "has_var"): _has_var,
    (RuntimeConfigObject, "_lookup"): _config_lookup,
    (MacroGenerator, "__call__"): _call_macro,
    (Compiler, "compile_node"): _compile_node,
    (Compiler, "_compile_code"): _compile_code,
    (RuntimeDatabaseWrapper, "__getattr__"): lambda self, name: noting(
        name, _stock_adapter_method(self, name)
    ),
}
