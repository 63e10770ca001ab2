"""dbt's selection syntax, applied by dbt's own code to the graph of all the projects."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import networkx
from dbt.contracts.state import PreviousState
from dbt.flags import get_flags
from dbt.graph import Graph, NodeSelector, SelectionCriteria
from dbt.graph.cli import parse_union
from dbt.graph.selector_methods import MethodManager, is_selected_node
from dbt.node_types import NodeType
from dbt_common.exceptions import DbtBaseException

from pipelines.core.errors import UsageError, suggest
from pipelines.core.graph import Check, CheckKind, Node, Step, reachable
from pipelines.core.workspace import WorkspaceView
from pipelines.tools.dbt.backend import backend_of
from pipelines.tools.dbt.internals.invocation import Invocation, no_project, without_colours
from pipelines.tools.dbt.project import DbtProject

_NEED_STATE = ("state", "result", "source_status")
_NAMED = "selector:"


class _Project:
    """One dbt project, whose manifest answers dbt's selection methods."""

    def __init__(self, project: DbtProject, steps: Iterable[Step], state: Path | None) -> None:
        settings = project.settings
        self.invocation = Invocation(settings, backend_of(settings).adapter_overrides)
        with self.invocation.active():
            manifest, previous = project.manifest(), None
            if state:
                folder = state / project.name if (state / project.name).is_dir() else state
                previous = PreviousState(folder, Path("target"), settings.folder)
        self._methods = MethodManager(manifest, previous)
        self.selectors: Mapping[str, Any] = self.invocation.config.selectors
        kinds = "nodes sources exposures metrics semantic_models saved_queries unit_tests functions"
        self._resources = {
            unique_id: resource
            for kind in kinds.split()
            for unique_id, resource in getattr(manifest, kind).items()
            if resource.config.enabled
        }
        own = {step.native_id: step.id for step in steps if step.project == project.name} | {**project.keys}
        # What is no step of ours, such as an ephemeral model, still has parents and children.
        self._ids = {id_: own.get(id_) or f"{project.name}:{id_}" for id_ in self._resources}

    def parents(self) -> Iterator[tuple[str, list[str]]]:
        for unique_id, resource in self._resources.items():
            read = (parent for parent in resource.depends_on_nodes if parent in self._ids)
            yield self._ids[unique_id], [self._ids[parent] for parent in read]

    def search(self, criteria: SelectionCriteria) -> dict[str, str]:
        """The id and dbt's name of each match."""
        with self.invocation.active():
            method = self._methods.get_method(criteria.method, criteria.method_arguments)
            found = method.search(set(self._ids), criteria.value)
            return {self._ids[unique_id]: self._resources[unique_id].name for unique_id in found}


class Selector(NodeSelector):
    """Each method returns asset keys and check ids. dbt's operators, such as `+`, cross between projects."""

    def __init__(self, workspace: WorkspaceView, state: Path | None = None) -> None:
        """`state` holds the artifacts of an earlier run, for `state:` and `result:`."""
        self._config, self._state, graph = workspace.config, state, workspace.graph
        self._by_dagster_key = graph.by_dagster_key
        self._steps = {step.id: step for step in graph.needs}
        with _as_usage_errors(f"--state {state}"):
            self._projects = {
                name: _Project(loaded, self._steps.values(), state)
                for name in workspace.config.projects
                if isinstance(loaded := workspace.project(name), DbtProject)
            }
        self._only: _Project | None = None  # set while one project's selectors.yml is applied
        parents: dict[str, set[str]] = defaultdict(set)
        for project in self._projects.values():
            for id_, read in project.parents():
                parents[id_].update(read)
        for id_, step in self._steps.items():
            if isinstance(step, Node):  # an edge around an ephemeral model would shorten a depth
                known = reachable(parents[id_], lambda each: () if each in self._steps else parents[each])
                parents[id_].update(set(step.deps) - known)
            elif step.tool != "dbt":
                parents[id_].update([step.asset, *step.reads])
        self.graph = Graph(networkx.DiGraph(parents).reverse())
        # All that dbt asks of the manifest when it adds the tests of what is selected.
        tests = {
            id_: SimpleNamespace(resource_type=NodeType.Test, depends_on_nodes=parents[id_])
            for id_ in graph.checks
        }
        sources = [key for key, node in graph.nodes.items() if node.external]
        self.manifest: Any = SimpleNamespace(nodes=tests, unit_tests={}, sources=sources)

    def select(self, texts: list[str]) -> set[str]:
        """What any of these terms selects. `selector:NAME` is a definition in a selectors.yml."""
        named = [text for text in texts if text.startswith(_NAMED)]
        found = {id_ for text in named for id_ in self._named(text.removeprefix(_NAMED))}
        modes = (project.invocation.flags.INDIRECT_SELECTION for project in self._projects.values())
        with no_project(), _as_usage_errors(f"'{' '.join(texts)}' is not a selection"):
            get_flags().INDIRECT_SELECTION = next((mode for mode in modes if mode != "eager"), "eager")
            if terms := [text for text in texts if text not in named]:
                found |= self.select_nodes(parse_union(terms, False), False)[0]
        return found & self._steps.keys()

    def left_out_by_default(self) -> set[str]:
        """The steps of each project that has a default selector, if that does not select them."""
        left = set()
        for name, project in self._projects.items():
            if default := project.invocation.config.get_default_selector_name():
                own = {id_ for id_, step in self._steps.items() if step.project == name}
                left |= own - self._defined_in(project, default)
        return left

    def _named(self, name: str) -> set[str]:
        known = [each for project in self._projects.values() for each in project.selectors]
        if name not in known:
            raise UsageError(f"No selectors.yml defines '{name}'.{suggest(name, known)}")
        projects = [project for project in self._projects.values() if name in project.selectors]
        return {id_ for project in projects for id_ in self._defined_in(project, name)}

    def _defined_in(self, project: _Project, name: str) -> set[str]:
        self._only = project
        try:
            with _as_usage_errors(f"{project.invocation.settings.folder / 'selectors.yml'}: {name}"):
                return set(self.select_nodes(project.selectors[name]["definition"], False)[0])
        finally:
            self._only = None

    def select_included(self, included_nodes: Any, spec: SelectionCriteria) -> Any:
        if spec.method in _NEED_STATE and not self._state:
            raise UsageError(f"'{spec.method}:{spec.value}' compares with an earlier run. Give --state DIR.")
        if self._only:
            return set(self._only.search(spec))
        if spec.method == "path" and spec.value in self._steps:  # a key looks like a path
            return {spec.value}
        if spec.method == "path" and (keys := self._by_dagster_key.get(tuple(spec.value.split("/")))):
            return set(keys)
        searches = [project.search(spec) for project in self._projects.values()]
        others = {id_ for id_, step in self._steps.items() if self._matches(step, spec)}
        found = others.union(*searches)
        if spec.method != "fqn":
            return found
        # dbt takes a project's models of one name together, as they are versions or come from packages.
        rivals = [[id_ for id_, name in each.items() if name == spec.value] for each in searches]
        rivals += [[key] for key in self._tables_named(spec.value, others if found else self._steps)]
        rivals = [
            keys for ids in rivals if (keys := [i for i in ids if isinstance(self._steps.get(i), Node)])
        ]
        if rivals[1:]:
            listed = "".join(f"\n  {key}" for key in sorted(key for keys in rivals for key in keys))
            raise UsageError(f"'{spec.value}' names several assets. Select by key:{listed}")
        return found.union(*rivals)  # with no other match, a source's name or a model's alias will do

    def _tables_named(self, name: str, ids: Iterable[str]) -> list[str]:
        steps = map(self._steps.__getitem__, ids)
        return [step.key for step in steps if isinstance(step, Node) and name in _names(step)]

    def _matches(self, step: Step, spec: SelectionCriteria) -> bool:
        """What dbt's methods mean for the steps that dbt does not know."""
        value, is_check = str(spec.value), isinstance(step, Check)
        if spec.method == "path":  # from the folder of pipelines.toml too
            file = self._config.root / step.file
            folders = {self._config.root, self._config.folder_of(step.project)}
            patterns = [os.path.normpath(Path(glob.escape(str(folder)), value)) for folder in folders]
            return any(path.match(pattern) for pattern in patterns for path in (file, *file.parents))
        if step.tool == "dbt":
            return False
        if isinstance(step, Check):
            name, source, kind = [step.name], None, "unit" if step.kind is CheckKind.UNIT else "data"
            resource_type = "unit_test" if step.kind is CheckKind.UNIT else "test"
        else:
            name, kind = step.key.split("/")[-2:], step.kind
            source, resource_type = (".".join(name), "source") if step.external else (None, "model")
        if spec.method == "fqn":
            names = [name, [step.project or "", *name]]
            return not source and any(is_selected_node(each, value, False) for each in names)
        values: dict[str, Iterable[str | None]] = {
            "tag": step.docs.tags,
            "group": [step.docs.group or step.project],
            "package": [step.project],
            "file": [PurePath(step.file).name, PurePath(step.file).stem],
            "source": [source, source and name[0]],
            "resource_type": [resource_type],
            "test_type" if is_check else "config.materialized": [kind],
        }
        method = ".".join([spec.method, *spec.method_arguments])
        return any(each and fnmatch(each, value) for each in values.get(method, ()))


def _names(node: Node) -> set[str]:
    """The last part of its key, and of the key that a translator gave it."""
    return {node.key.split("/")[-1], *(node.dagster_key or ())[-1:]}


@contextmanager
def _as_usage_errors(where: str) -> Iterator[None]:
    try:
        yield
    except (DbtBaseException, NotImplementedError, ValueError) as error:  # the last two are from paths
        raise UsageError(f"{where}: {' '.join(without_colours(error).split())}") from None
