"""Turns a project's actions into assets and checks."""

import re
from collections import Counter
from collections.abc import Iterable
from graphlib import TopologicalSorter

from pipelines.core.config import PUBLISH, model_clock_interval
from pipelines.core.errors import UsageError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Check, CheckKind, Column, Docs, Fragment, Node, Refresh, check_id
from pipelines.tools.dataform.actions import Action, Actions
from pipelines.tools.dataform.implicit import ImplicitInputs
from pipelines.tools.dataform.windows import windowing_of, without_own_bounds

_CHECK_KINDS = {"assertion": CheckKind.DATA, "test": CheckKind.UNIT}
# Changing one of these does not change a table's rows, so they are left out of its code hash.
_NOT_DATA = {
    "actionDescriptor",
    "canonicalTarget",
    "dependencyTargets",
    "fileName",
    "hermeticity",
    "protected",
    "tags",
}
_NOT_A_TABLE = r"\bcreate\s+(?:or\s+replace\s+)?(?:\w+\s+)?(?:function|procedure|model|schema|index)\s+"


def _code_hash(action: Action) -> str:
    spec = {name: value for name, value in action.spec.items() if name not in _NOT_DATA}
    spec["bigquery"] = {name: value for name, value in action.bigquery.items() if name != "labels"}
    # Blank lines around a config block end up in the query.
    return fingerprint({name: text.strip() if isinstance(text, str) else text for name, text in spec.items()})


def _has_table(action: Action) -> bool:
    if action.kind != "operation":
        return action.kind not in ("notebook", "property_graph")
    # `hasOutput` is also how a project lets others ref() a function or a model.
    own_name = rf"(?:if\s+not\s+exists\s+)?(?:[\w`-]+\.)*`?{re.escape(action.spec['target']['name'])}\b"
    return bool(action.spec.get("hasOutput")) and not re.search(_NOT_A_TABLE + own_name, action.sql, re.I)


def _tagged(action: Action, setting: str) -> str | None:
    """The value in a tag such as "clock_interval:5m"."""
    parts = (tag.partition(":") for tag in action.spec.get("tags", ()))
    return next((value for name, colon, value in parts if colon and name == setting), None)


def _unique(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(items))


class FragmentBuilder:
    """Works out each action's inputs, and the asset that each check belongs to."""

    def __init__(self, actions: Actions) -> None:
        self.actions = actions
        self.implicit = ImplicitInputs(actions)
        everything = list(actions.by_id.values())
        self.before = {action: actions.dependencies(action) for action in everything}
        self.checks = [action for action in everything if action.kind in _CHECK_KINDS and not action.disabled]
        # Core 2 has inline tables, whose queries it writes into their readers.
        self.assets = [action for action in everything if action.kind not in (*_CHECK_KINDS, "inline")]
        self.views = self._assertions_read_as_views(everything)
        self._follow_names_in_assertions()
        self.depth: dict[Action, int] = {}
        for action in TopologicalSorter(self.before).static_order():
            self.depth[action] = 1 + max((self.depth[other] for other in self.before[action]), default=0)
        self.owner = {check: self._owner(check) for check in self.checks}
        self.names = self._check_names()

    def fragment(self) -> Fragment:
        standalone = [
            check for check in self.checks if self.owner[check] == check.key and check.kind != "test"
        ]
        assets = dict.fromkeys((*self.assets, *self.views, *standalone))
        return Fragment(tuple(map(self._node, assets)), tuple(map(self._check, self.checks)))

    def _assertions_read_as_views(self, everything: list[Action]) -> dict[Action, None]:
        """Dataform stores each assertion as a view. We store only those that something selects from."""
        schemas = {action.key.split("/")[-2] for action in everything if action.kind == "assertion"}
        readers = (action for action in everything if any(schema in action.sql for schema in schemas))
        named = (
            other for action in readers if not action.disabled for other in self.actions.named_in(action)
        )
        return dict.fromkeys(other for other in named if other.kind == "assertion")

    def _follow_names_in_assertions(self) -> None:
        """An assertion waits for tables that it names without `ref()`, unless that could make a cycle."""
        awaited = {other for before in self.before.values() for other in before}
        for check in self.checks:
            if check.kind == "assertion" and check not in awaited and "parentAction" not in check.spec:
                named = self.actions.named_in(check)
                self.before[check] += [other for other in named if other.kind != "assertion"]

    def _needs(self, action: Action) -> tuple[list[Action], list[Action]]:
        """The assets and the checks that come directly before `action`."""
        assets, checks = [], []
        pending = list(self.before[action])
        seen = set(pending)
        for other in pending:
            is_check = other.kind in _CHECK_KINDS
            if other in self.views or not (is_check or other.kind == "inline"):
                assets.append(other)
            if is_check and not other.disabled:
                checks.append(other)
            elif other.disabled or other.kind == "inline":  # never run, so wait for what it waits for
                further = [before for before in self.before[other] if before not in seen]
                seen.update(further)
                pending += further
        return assets, checks

    def _owner(self, check: Action) -> str:
        """The key of the asset that a check belongs to: its parent, or else the last built of its inputs."""
        assets = self._needs(check)[0]
        if check.kind == "test" or not assets:
            return check.key
        if parent := check.spec.get("parentAction"):
            assets = [asset for asset in assets if asset.spec.get("target") == parent] or assets
        return max(
            assets,
            key=lambda asset: (asset.kind != "source" and not asset.disabled, self.depth[asset], asset.key),
        ).key

    def _check_names(self) -> dict[Action, str]:
        names = {
            check: re.sub(r"[^A-Za-z0-9_]", "_", check.spec.get("name") or check.spec["target"]["name"])
            for check in self.checks
        }
        uses = Counter((self.owner[check], name) for check, name in names.items())
        return {
            check: name if uses[self.owner[check], name] == 1 else f"{name}_{self._suffix(check)}"
            for check, name in names.items()
        }

    def _suffix(self, check: Action) -> str:
        return fingerprint(check.key, check.spec.get("name"))[:6]

    def _links(self, action: Action) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The keys of an action's inputs, and the ids of the checks that must pass before it runs."""
        assets, checks = self._needs(action)
        gates = (check_id(self.owner[check], self.names[check]) for check in checks)
        return _unique(asset.key for asset in assets), _unique(gates)

    def _node(self, action: Action) -> Node:
        if action.key.count("/") < 2:
            raise UsageError(f"{action.file}: an action here has no name. Give it one.")
        only_a_check = action.kind == "assertion" and action not in self.views
        external = action.kind == "source" or action.disabled or only_a_check
        # A real materialized view breaks when a table under it is replaced. A translated one is a plain view.
        live = action.kind in ("view", "assertion") or (
            action.kind == "materialized_view" and self.actions.translated
        )
        deps, gates = ((), ()) if external else self._links(action)
        spec, windows = action.spec, None if external else windowing_of(action, deps)
        return Node(
            key=action.key,
            kind="disabled" if action.disabled else action.kind,
            refresh=Refresh.EXTERNAL if external else Refresh.LIVE if live else Refresh.STORED,
            file=action.file,
            tool="dataform",
            project=self.actions.project,
            native_id=action.id,
            deps=deps,
            gates=gates,
            code_hash=_code_hash(action),
            implicit=()
            if external
            else self.implicit.of(without_own_bounds(action, windows) if windows else action),
            windows=windows,
            also_writes=() if external else self.implicit.written_by(action),
            clock_interval=model_clock_interval(_tagged(action, "clock_interval"), action.file),
            unique_key=action.unique_key,
            publish=next((way for way in PUBLISH if f"publish:{way}" in spec.get("tags", ())), None),
            has_table=_has_table(action) and not only_a_check,
            sql="" if external else (spec.get("query") or action.sql).strip(),
            docs=Docs(
                description=action.description,
                columns=tuple(Column(path, c.get("description", "")) for path, c in action.columns.items()),
                tags=_unique(spec.get("tags", ())),
                group=self.actions.project,
            ),
        )

    def _check(self, action: Action) -> Check:
        reads, gates = self._links(action) if action.kind == "assertion" else ((), ())
        return Check(
            asset=self.owner[action],
            name=self.names[action],
            file=action.file,
            kind=_CHECK_KINDS[action.kind],
            tool="dataform",
            project=self.actions.project,
            native_id=action.id,
            reads=reads,
            sql=(action.spec.get("query") or action.spec.get("testQuery") or "").strip(),
            implicit=self.implicit.of(action) if action.kind == "assertion" else (),
            gates=gates,
            code_hash=_code_hash(action),
            docs=Docs(description=action.description, tags=_unique(action.spec.get("tags", ()))),
        )
