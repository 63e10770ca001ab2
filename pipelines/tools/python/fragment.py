"""From a team's Dagster definitions to nodes and checks."""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dagster import AssetCheckSpec, AssetKey, AssetsDefinition, AssetSpec, SourceAsset

from pipelines.core.config import Config
from pipelines.core.errors import UsageError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import PYTHON, Check, Docs, Fragment, Node, Refresh, check_id
from pipelines.tools.python.module import TeamModule

TABLES_KEY = "tables"  # of the resource that gives SQL the branch's names


def team_assets(team: TeamModule) -> list[AssetsDefinition]:
    """Each of the team's assets and checks, in whatever form it was given."""
    found, listed = [], [*(team.defs.assets or ()), *(team.defs.asset_checks or ())]
    for given in {id(each): each for each in listed}.values():
        if isinstance(given, AssetsDefinition):
            found.append(given)
        elif isinstance(given, AssetSpec):
            found.append(AssetsDefinition(specs=[given]))
        elif isinstance(given, SourceAsset):
            spec = AssetSpec(
                given.key,
                description=given.description,
                metadata=given.raw_metadata,
                partitions_def=given.partitions_def,
            ).with_io_manager_key(given.get_io_manager_key())
            found.append(AssetsDefinition(specs=[spec], resource_defs=given.resource_defs))
        else:
            raise UsageError(
                f"{team.file}: the assets of a {type(given).__name__} are unknown until Dagster loads them. "
                "Leave it out, and merge it with load_definitions by hand."
            )
    return found


class DefinitionsReader:
    """Reads the team's definitions into `fragment`, given the other nodes that the graph will have."""

    def __init__(self, config: Config, team: TeamModule, others: Iterable[Node]) -> None:
        self._config = config
        self._team = team
        # An engine that projects build on is one that we may write to.
        writable = {project.engine for project in config.projects.values()} or config.engines.keys()
        self._state_engine = min(writable, key=lambda name: (config.engines[name].capabilities.billed, name))
        by_key: dict[str, Node] = {}
        for node in others:  # as linking chooses: the writer, or else the first that declares it
            if node.key not in by_key or not node.external:
                by_key[node.key] = node
        self._by_key = by_key
        self._declared: dict[tuple[str, ...], list[Node]] = {}
        for node in by_key.values():
            self._declared.setdefault(node.dagster_key or tuple(node.key.split("/")), []).append(node)
        self._nodes: list[Node] = []
        self._checks: list[Check] = []
        self._mentioned: dict[str, Node] = {}
        for assets in team_assets(team):
            self._read(assets)
        defined = {node.key for node in self._nodes} | by_key.keys()
        unknown = [node for key, node in self._mentioned.items() if key not in defined]
        self.fragment = Fragment((*self._nodes, *unknown), tuple(self._checks))

    def _tables(self, key: AssetKey) -> list[Node]:
        """What a Dagster key stands for: a model, the sources that name it, or else a node of its own."""
        path = tuple(key.path)
        if path in self._declared:
            return self._declared[path]
        name = "/".join(part.replace("/", "%2F") for part in path)
        if other := self._by_key.get(name):
            raise UsageError(
                f"{self._team.file}: {other.file} gives {name} the key {'/'.join(other.dagster_key)}. "
                "Use that key."
            )
        is_table = len(path) in (3, 4) and path[0] in self._config.engines
        node = Node(
            key=name,
            kind="source",
            refresh=Refresh.EXTERNAL,
            file=self._team.file,
            has_table=is_table,
            state_engine="" if is_table else self._state_engine,
            dagster_key=() if name == "/".join(path) else path,
        )
        return [self._mentioned.setdefault(name, node)]

    def _keys(self, keys: Iterable[AssetKey]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.key for key in keys for node in self._tables(key)))

    def _read(self, assets: AssetsDefinition) -> None:
        specs = [assets.specs_by_key[key] for key in sorted(assets.keys)]
        # A run of a partitioned asset needs a partition, so it is left to the team's own schedules.
        is_run = assets.is_materializable and not any(spec.partitions_def for spec in specs)
        functions = _functions(assets)
        file = next(filter(None, (self._team.relative(_file(each)) for each in functions)), self._team.file)
        code = fingerprint([_source(each) for each in functions])
        nodes = [
            self._node(assets, spec, table, file, code) if is_run else replace(table, docs=_docs(spec))
            for spec in specs
            for table in self._written(spec, file)
            if is_run or table.key not in self._by_key
        ]
        versions = [spec.code_version for spec in specs]
        check_code = fingerprint(versions) if versions and all(versions) else code
        checks = [self._check(spec, file, check_code) for spec in assets.check_specs if is_run]
        ids = (*(node.key for node in nodes), *(check.id for check in checks))
        together = () if assets.can_subset or len(ids) < 2 else ids
        self._nodes += [replace(node, runs_with=together) for node in nodes]
        self._checks += [replace(check, runs_with=together) for check in checks]

    def _written(self, spec: AssetSpec, file: str) -> list[Node]:
        tables = self._tables(spec.key)
        if model := next((node for node in tables if not node.external), None):
            raise UsageError(
                f"{spec.key.to_user_string()} is defined twice: in {model.file} and in {file}. Rename one."
            )
        return tables

    def _node(self, assets: AssetsDefinition, spec: AssetSpec, table: Node, file: str, code: str) -> Node:
        is_read_by_sql = table.key in self._by_key and table.has_table
        return Node(
            key=table.key,
            kind=PYTHON,
            refresh=Refresh.STORED,
            file=file,
            tool=PYTHON,
            native_id=spec.key.to_user_string(),
            deps=self._keys(dep.asset_key for dep in sorted(spec.deps, key=lambda dep: dep.asset_key)),
            code_hash=fingerprint(spec.code_version) if spec.code_version else code,
            unquoted=table.unquoted,
            # Only a project's word that it reads the table shows that the asset makes one.
            has_table=is_read_by_sql,
            self_changing=is_read_by_sql,
            keeps_name=bool(table.state_engine) or TABLES_KEY not in assets.required_resource_keys,
            state_engine=table.state_engine,
            dagster_key=table.dagster_key,
            docs=_docs(spec),
        )

    def _check(self, spec: AssetCheckSpec, file: str, code: str) -> Check:
        table = self._tables(spec.asset_key)[0]
        return Check(
            asset=table.key,
            name=spec.name,
            file=file,
            tool=PYTHON,
            native_id=check_id(spec.asset_key.to_user_string(), spec.name),
            reads=self._keys([spec.asset_key, *(dep.asset_key for dep in spec.additional_deps)]),
            blocking=spec.blocking,
            code_hash=code,
            state_engine=table.state_engine,
            docs=Docs(spec.description or ""),
        )


def _docs(spec: AssetSpec) -> Docs:
    tags = tuple(f"{name}={value}" if value else name for name, value in spec.tags.items())
    return Docs(spec.description or "", tags, group=spec.group_name, owners=tuple(spec.owners))


def _functions(assets: AssetsDefinition) -> Sequence[Any]:
    ops = assets.node_def.iterate_op_defs() if assets.is_executable else ()
    return [
        getattr(op.compute_fn, "decorated_fn", op.compute_fn) for op in sorted(ops, key=lambda op: op.name)
    ]


def _file(function: Any) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and code.co_filename


def _source(function: Any) -> str:
    with suppress(OSError, TypeError):  # it was not written in a file
        return inspect.getsource(function)
    return ""
