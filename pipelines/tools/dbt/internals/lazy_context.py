"""Jinja contexts whose macros and costly members are set up when they are first read.

dbt makes several contexts for each node, and would wrap every macro of every package for each of them.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from dbt.clients.jinja import MacroGenerator
from dbt.context.macros import MacroNamespace
from dbt.context.manifest import ManifestContext
from dbt.context.providers import UnitTestContext
from dbt.contracts.graph.nodes import Macro
from dbt_common.clients import jinja

_stock_to_dict = ManifestContext.to_dict
# The properties of a context that are slow to make, and that come out the same whenever they are made.
_LATE = frozenset(["exceptions", "flags", "invocation_args_dict", "modules", "target", "this", "var"])


class _Late:
    """A property of a context that nothing has read yet."""

    def __init__(self, member: property, context: ManifestContext) -> None:
        self._member = member
        self._context = context
        self._made: list[Any] = []

    def value(self) -> Any:
        self._made = self._made or [self._member.__get__(self._context)]
        return self._made[0]


class _Scope(dict[str, Any]):
    """A dict that replaces a `Macro` with its callable, and a `_Late` with its value, when it is read."""

    _bind: Callable[[Macro], MacroGenerator]

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if type(value) is Macro:
            value = self[name] = self._bind(value)
        elif type(value) is _Late:
            value = self[name] = value.value()
        return value

    def __iter__(self) -> Iterator[str]:  # without this, `dict(scope)` and `**scope` skip `__getitem__`
        return super().__iter__()

    def copy(self) -> dict[str, Any]:
        return dict(self)

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
    pop, setdefault = MutableMapping.pop, MutableMapping.setdefault
    _MutableMapping__marker = MutableMapping._MutableMapping__marker  # type: ignore[attr-defined]


def _scope(bind: Callable[[Macro], MacroGenerator], *contents: Mapping[str, Any]) -> _Scope:
    scope = _Scope()
    scope._bind = bind
    for each in contents:
        scope.update(each)
    return scope


class _Namespace(MacroNamespace):
    def get_from_package(self, package_name: str | None, name: str) -> MacroGenerator | None:
        """dbt would raise an error that is slow to make, and that its only caller takes for None."""
        is_known = package_name in (None, "dbt") or package_name in self.packages
        return super().get_from_package(package_name, name) if is_known else None


def _build_namespace(self: ManifestContext) -> MacroNamespace:
    builder, macros = self._get_namespace_builder(), self.manifest.get_macros_by_package()
    internal = builder.internal_package_names_order  # the first of these wins
    own = {package: found for package, found in macros.items() if found and package not in internal}

    def bind(macro: Macro) -> MacroGenerator:
        return MacroGenerator(macro, context, builder.node, builder.thread_ctx)

    self._ctx = context = _scope(bind, self._ctx)
    return _Namespace(
        global_namespace=_scope(bind, own.get(builder.root_package, {})),
        local_namespace=_scope(bind, own.get(builder.search_package, {})),
        global_project_namespace=_scope(bind, *(macros.get(package, {}) for package in reversed(internal))),
        packages={package: _scope(bind, found) for package, found in own.items()},
    )


def _to_dict(self: ManifestContext) -> dict[str, Any]:
    if not (isinstance(self.namespace, _Namespace)):
        return _stock_to_dict(self)
    context: Any = self._ctx
    context["context"] = context
    late = () if isinstance(self, UnitTestContext) else _LATE  # making its `this` changes the node
    members = {
        name: _Late(member, self) if name in late and type(member) is property else member.__get__(self)
        for name, member in self._context_members_.items()
    }
    context["builtins"] = _scope(context._bind, members)
    context.update(members)
    for scope in reversed(list(self.namespace._search_order())):
        context.update(dict.items(scope))  # type: ignore[misc]
    return context


PATCHES = {
    (ManifestContext, "_build_namespace"): _build_namespace,
    (ManifestContext, "to_dict"): _to_dict,
    # Jinja's own would copy the context, and so read all of it. dbt does the same for its text templates.
    (jinja.NativeSandboxTemplate, "new_context"): jinja.MacroFuzzTemplate.new_context,
}
