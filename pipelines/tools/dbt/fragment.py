"""From a dbt manifest to nodes and checks, by way of dagster-dbt's translator."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dagster import AssetKey
from dagster_dbt import DagsterDbtTranslator, DagsterDbtTranslatorSettings

from pipelines.core.config import PUBLISH, Config, model_clock_interval
from pipelines.core.errors import UsageError, suggest
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import (
    Check,
    CheckKind,
    Column,
    Docs,
    Fragment,
    Freshness,
    Node,
    Refresh,
    Relation,
    make_key,
    reachable,
    split_key,
)
from pipelines.core.implicit import Input
from pipelines.core.naming import fold_case
from pipelines.core.windows import Windowing
from pipelines.tools.dbt.backend import Kind, backend_of, kind_of
from pipelines.tools.dbt.code_hashes import CodeHasher, ParseInputs, Props, is_ephemeral
from pipelines.tools.dbt.definitions import ProjectCode, macro_hashes, read_definitions
from pipelines.tools.dbt.foresight import Foresight
from pipelines.tools.dbt.hook_targets import HookTargets
from pipelines.tools.dbt.settings import DbtSettings
from pipelines.tools.dbt.trace import Trace, TraceScope
from pipelines.tools.dbt.translation import with_meta
from pipelines.tools.dbt.windows import event_time, is_read_whole, windowing_of

_ASSET_TYPES = ("model", "seed", "snapshot", "source", "function")
_PERIOD_SECONDS = {"minute": 60, "hour": 3600, "day": 86400}


class _Translator(DagsterDbtTranslator):
    """Keys an asset by its table, so that projects link up. Groups and owners are as in dagster-dbt."""

    def __init__(self, config: Config, engine: str) -> None:
        super().__init__(DagsterDbtTranslatorSettings(enable_source_tests_as_checks=True))
        self._config = config
        self._engine = engine

    def get_asset_key(self, dbt_resource_props: Props) -> AssetKey:
        props = dbt_resource_props
        database = self._config.key_database(self._engine, props.get("database") or None)
        name = props.get("identifier") or props.get("alias") or props["name"]
        return AssetKey(make_key(self._engine, Relation(props["schema"], name, database)).split("/"))


class ManifestReader:
    """Reads a manifest into `fragment`, `definitions`, `keys` by unique id, and `environment_variables`."""

    def __init__(
        self,
        config: Config,
        project: str,
        manifest: dict[str, Any],
        inputs: ParseInputs,
        render: Callable[[Trace], None],
        settings: DbtSettings,
    ) -> None:
        self._config = config
        self._project = project
        self._inputs = inputs
        self._groups = {group["name"]: group for group in manifest["groups"].values()}
        self._engine = config.projects[project].engine
        self._connection = config.engines[self._engine]
        self._backend = backend_of(settings)
        self._translator = _Translator(config, self._engine)
        self._resources: dict[str, Props] = {
            **manifest["sources"],
            **manifest["nodes"],
            **manifest.get("functions", {}),
            **manifest["unit_tests"],
            **manifest["exposures"],
        }
        self._hasher = CodeHasher(self._resources, manifest["macros"], inputs)
        target = config.production_targets[project], inputs.target[1]
        self._production_hasher = CodeHasher(
            self._resources, manifest["macros"], replace(inputs, target=target)
        )
        code = ProjectCode(macro_hashes(manifest, inputs))
        scope = TraceScope(config, self._engine, code, settings.adapter)
        self._foresight = Foresight(scope, self._resources, self._hasher, render)
        self.definitions = read_definitions(manifest, inputs, self._foresight.scope.code)
        self.keys = {
            unique_id: "/".join(self._translator.get_asset_key(props).path)
            for unique_id, props in self._resources.items()
            if props["resource_type"] in _ASSET_TYPES and not is_ephemeral(props)
        }
        if settings.dialect.stand_in:
            self._refuse_names_that_differ_in_case()
        self._match_sources_to_models()
        self._built = {key for id_, key in self.keys.items() if not id_.startswith("source.")}
        self._hook_targets = HookTargets(self._resources, self.keys, self._hasher)
        self._gates: dict[str, list[str]] = defaultdict(list)  # by the unique id of the guarded model
        self._placeholders: list[Node] = []
        checks = self._checks()
        freshness = {
            self.keys[id_]: _freshness(props, inputs.freshness_queries.get(id_, ()))
            for id_, props in manifest["sources"].items()
        }
        self.fragment = Fragment(
            nodes=(
                *self._backend.adjust_nodes([*map(self._node, self.keys)]),
                *self._placeholders[:1],
                *map(self._exposure, manifest["exposures"].values()),
            ),
            checks=tuple(checks),
            freshness={
                key: replace(limits, translated=bool(settings.dialect.stand_in))
                for key, limits in freshness.items()
                if limits
            },
        )
        self.environment_variables = self._hasher.environment_variables

    def _refuse_names_that_differ_in_case(self) -> None:
        """For a translated project: production has a table for each such name, and this engine only one."""
        spellings: dict[str, str] = {}
        for id_, key in self.keys.items():
            if (other := spellings.setdefault(key.lower(), key)) != key:
                raise UsageError(
                    f"{self._file(self._resources[id_])}: {key} and {other} differ only in case. "
                    "They are two tables in production, but one here. Use one spelling, or rename one."
                )

    def _match_sources_to_models(self) -> None:
        """A source that spells a model's table in another letter case gets the model's key."""
        capabilities = self._connection.capabilities

        def stored(key: str, written_by: str) -> Relation:
            table, unquoted = split_key(key)[1], _unquoted(self._resources[written_by])
            folded = unquoted if capabilities.folds_unquoted_names else ()
            parts = folded if capabilities.case_sensitive else table._fields
            return table._replace(**{part: fold_case(getattr(table, part) or "") for part in parts})

        built = {stored(key, id_): key for id_, key in self.keys.items() if not id_.startswith("source.")}
        for id_, key in self.keys.items():
            model = built.get(table := stored(key, id_)) if id_.startswith("source.") else None
            # The source will be rendered with the model's spelling and its own quotes.
            if model and stored(model, id_) == table:
                self.keys[id_] = model

    def _parents(self, unique_id: str) -> list[str]:
        parents = self._resources[unique_id].get("depends_on", {}).get("nodes", [])
        return [parent for parent in parents if parent in self._resources]  # not metrics

    def _inlined(self, unique_id: str) -> set[str]:
        """A node and the ephemeral models that become part of its SQL."""
        return reachable([unique_id], lambda id_: [p for p in self._parents(id_) if p not in self.keys])

    def _reads(self, unique_id: str) -> tuple[str, ...]:
        parents = (parent for id_ in sorted(self._inlined(unique_id)) for parent in self._parents(id_))
        return tuple(dict.fromkeys(self.keys[parent] for parent in parents if parent in self.keys))

    def _production_hash(self, unique_id: str) -> str:
        """Call this after the node's own hash is computed. Most projects are spared a second hashing."""
        return self._production_hasher.hash(unique_id) if self._hasher.reads_target else ""

    def _own_sources(self, unique_id: str) -> tuple[str, ...]:
        """The project's own models that a node reads only by `source()`, which in dbt sets no order."""
        parents = {
            parent for id_ in self._inlined(unique_id) for parent in self._parents(id_)
        } & self.keys.keys()
        referred = {self.keys[id_] for id_ in (*parents, unique_id) if not id_.startswith("source.")}
        return tuple(sorted({self.keys[parent] for parent in parents} & self._built - referred))

    def _implicit(self, unique_id: str) -> tuple[Input, ...]:
        found = (read for id_ in sorted(self._inlined(unique_id)) for read in self._foresight.inputs(id_))
        return tuple(dict.fromkeys(found))

    def _file(self, props: Props) -> str:
        path = self._inputs.package_roots[props["package_name"]] / props["original_file_path"]
        return os.path.relpath(path, self._config.root)

    def _node(self, unique_id: str) -> Node:
        props, key = self._resources[unique_id], self.keys[unique_id]
        config, capabilities = props["config"], self._connection.capabilities
        is_source = props["resource_type"] == "source"
        location = self._backend.source_files(props) if is_source else None
        source_hash = fingerprint(location) if location else ""
        if is_source:
            kind = Kind("source", Refresh.EXTERNAL, has_table=location is None)
        elif _is_blank(props):
            kind = Kind("blank", Refresh.EXTERNAL)
        else:
            materialized = "function" if props["resource_type"] == "function" else config["materialized"]
            kind = self._backend.adjust_kind(kind_of(materialized, self._connection))
        appends = kind.name == "incremental" and capabilities.appends_by_default
        strategy = config.get("incremental_strategy") or ("append" if appends else None)
        ignores_key = strategy == "append" and not capabilities.only_merge_key
        unique_key = () if ignores_key else config.get("unique_key") or ()
        # On a streaming engine, rebuilding a view would drop the materialized views that read it.
        rebuildable = kind.name == "view" and not capabilities.self_updating_views
        owned = {**props, "group": self._groups.get(props.get("group") or "")}
        is_built = kind.refresh is not Refresh.EXTERNAL
        comments = _comments(props) if is_built and kind.has_table else {}
        node = Node(
            key=key,
            kind=kind.name,
            refresh=kind.refresh,
            file=self._file(props),
            tool="dbt",
            project=self._project,
            native_id=unique_id,
            # A model may declare its own table as a source, to read what it built before.
            deps=tuple(dep for dep in self._reads(unique_id) if dep != key),
            own_sources=self._own_sources(unique_id),
            implicit=self._implicit(unique_id) if is_built else (),
            also_writes=self._hook_targets.of(props) if is_built else (),
            clock_interval=model_clock_interval(
                (config.get("meta") or {}).get("clock_interval"), self._file(props)
            ),
            comments_hash=fingerprint(comments) if comments else "",
            commented=tuple(comments),
            gates=tuple(gate for id_ in sorted(self._inlined(unique_id)) for gate in self._gates[id_]),
            code_hash=source_hash if is_source else self._hasher.hash(unique_id),
            production_hash="" if is_source else self._production_hash(unique_id),
            unique_key=(unique_key,) if isinstance(unique_key, str) else tuple(unique_key),
            unquoted=_unquoted(props),
            has_table=kind.has_table,
            self_changing=kind.self_changing,
            fixes_columns=rebuildable and self._hasher.lists_columns(unique_id),
            has_foreign_keys=_has_foreign_keys(props),
            publish=_publish(config, self._file(props)),
            windows=self._windowing(unique_id) if is_built and props["resource_type"] == "model" else None,
            sql=f"select * from {location}" if location else props.get("raw_code") or "",
            docs=Docs(
                description=props.get("description") or "",
                columns=tuple(
                    Column(name, column.get("description") or "", column.get("data_type") or "")
                    for name, column in props.get("columns", {}).items()
                ),
                tags=tuple(props.get("tags", ())),
                group=self._translator.get_group_name(props),
                owners=tuple(self._translator.get_owners(owned) or ()),
            ),
        )
        merge_key = capabilities.only_merge_key
        if merge_key and node.unique_key not in ((), (merge_key,)):
            raise UsageError(
                f"{node.file}: the model {props['name']} has the unique_key {', '.join(node.unique_key)}, "
                f"and engine '{self._engine}' can merge only on {merge_key}. Select the key as {merge_key}."
            )
        return with_meta(node, props)

    def _windowing(self, unique_id: str) -> Windowing | None:
        props = self._resources[unique_id]
        config, code = props["config"], props["raw_code"]
        is_microbatch = (config["materialized"], config.get("incremental_strategy")) == (
            "incremental",
            "microbatch",
        )
        is_microbatch = is_microbatch and self._inputs.runs_batches
        if not (is_microbatch or "pipelines_window" in (config.get("meta") or {})):
            return None
        code = "\n".join([code, *self._hasher.macros_called_by(code)])
        inputs = {}
        for parent in self._parents(unique_id):
            if (time := event_time(self._resources[parent])) and not is_read_whole(
                code, self._resources[parent]
            ):
                # An ephemeral model has no table, so the tables under it stand for it.
                under = {
                    id_ for each in self._inlined(parent) for id_ in self._parents(each)
                } & self.keys.keys()
                for id_ in [parent] if parent in self.keys else sorted(under):
                    # Among several, a column of that name may be a dimension's, and mean another time.
                    if own := event_time(self._resources[id_]) or (time if len(under) == 1 else ""):
                        inputs[self.keys[id_]] = own
        inputs.pop(self.keys[unique_id], None)
        can_replace = self._backend.replaces_windows
        return windowing_of(
            props, self._file(props), code, inputs, is_microbatch=is_microbatch, can_replace=can_replace
        )

    def _exposure(self, props: Props) -> Node:
        """A dashboard or other use of the project, which is shown below what it reads and never built."""
        facts = (f"{name.title()}: {props[name]}" for name in ("type", "maturity", "url") if props.get(name))
        about = "\n\n".join(filter(None, [props.get("label"), props.get("description"), *facts]))
        emails = props["owner"].get("email") or ()
        owners = (emails,) if isinstance(emails, str) else tuple(emails)
        return Node(
            key=make_key(self._engine, Relation(f"{self._project}_exposures", props["name"])),
            kind="exposure",
            refresh=Refresh.EXTERNAL,
            file=self._file(props),
            tool="dbt",
            project=self._project,
            native_id=props["unique_id"],
            deps=self._reads(props["unique_id"]),
            has_table=False,
            docs=Docs(about, tuple(props.get("tags", ())), group="exposures", owners=owners),
        )

    def _checks(self) -> list[Check]:
        checks: dict[str, Check] = {}
        for unique_id, props in sorted(self._resources.items()):
            # A test of a disabled or unknown model stays in the manifest, marked as disabled.
            enabled = props["config"].get("enabled", True)
            if props["resource_type"] not in ("test", "unit_test") or not enabled or _is_blank(props):
                continue
            check, guarded = (self._data_test if props["resource_type"] == "test" else self._unit_test)(props)
            if check.id in checks:
                check = replace(check, name=f"{check.name}_{fingerprint(unique_id)[:6]}")
            checks[check.id] = check
            if guarded:
                self._gates[guarded].append(check.id)
        return list(checks.values())

    def _check(self, props: Props, subject: str | None, reads: tuple[str, ...]) -> Check:
        if subject in self.keys or reads:
            asset = self.keys.get(subject or "") or reads[0]
        else:
            schema = self._config.projects[self._project].target_schema
            asset = make_key(self._engine, Relation(schema, f"{self._project}_tests"))
            docs = Docs(description="Holds the project's tests that read no table.")
            node = Node(asset, "tests", Refresh.EXTERNAL, self._file(props), has_table=False, docs=docs)
            self._placeholders.append(node)
        tags = props.get("tags") or props["config"].get("tags") or ()
        return Check(
            asset=asset,
            name=re.sub(r"[^A-Za-z0-9_]", "_", props["name"]),
            file=self._file(props),
            tool="dbt",
            project=self._project,
            native_id=props["unique_id"],
            reads=reads,
            sql="" if props.get("test_metadata") else props.get("raw_code") or "",
            code_hash=self._hasher.hash(props["unique_id"]),
            production_hash=self._production_hash(props["unique_id"]),
            implicit=self._foresight.inputs(props["unique_id"]),
            writes=self._foresight.writes(props["unique_id"]),
            also_writes=self._hook_targets.of(props),
            docs=Docs(props.get("description") or "", tuple(tags)),
        )

    def _data_test(self, props: Props) -> tuple[Check, str | None]:
        """The check, and the ephemeral model whose readers it guards, if it tests one."""
        parents = self._parents(props["unique_id"])
        named = (props["config"].get("meta") or {}).get("dagster", {}).get("ref", {}).get("name")
        subject = (
            next((parent for parent in parents if self._resources[parent]["name"] == named), None)
            or props.get("attached_node")
            # A test on a source has no attached node, and lists that source last.
            or next(iter(parents[::-1] if props.get("test_metadata") else parents), None)
        )
        warn_only = str(props["config"].get("severity")).lower() == "warn"
        on_ephemeral = subject is not None and subject not in self.keys
        check = self._check(props, subject, self._reads(props["unique_id"]))
        if self._inputs.warnings_fail:
            warn_only, check = False, replace(check, code_hash=fingerprint(check.code_hash, "warn_error"))
        guards_readers = on_ephemeral and not warn_only and len(parents) == 1
        check = replace(check, warn_only=warn_only, blocking=not (warn_only or on_ephemeral))
        return replace(check, joins=self._joins(props, subject)), subject if guards_readers else None

    def _joins(self, props: Props, child: str | None) -> tuple[str, ...]:
        test = props.get("test_metadata") or {}
        if test.get("name") not in ("relationships", "relationships_where") or child not in self.keys:
            return ()
        parent = next((each for each in self._parents(props["unique_id"]) if each != child), child)
        columns = [str(test["kwargs"].get(name)) for name in ("column_name", "field")]
        return (self.keys[child], columns[0], self.keys[parent], columns[1]) if parent in self.keys else ()

    def _unit_test(self, props: Props) -> tuple[Check, str | None]:
        """The check, and the model that it must pass for."""
        model = self._parents(props["unique_id"])[0]
        # dbt takes the column types of `this` from the model's table, so such a test cannot come first.
        needs_table = model in self.keys and any(given["input"] == "this" for given in props["given"])
        check = self._check(props, model, (self.keys[model],) if needs_table else self._reads(model))
        return replace(check, kind=CheckKind.UNIT), None if needs_table else model


def _publish(config: Props, file: str) -> str | None:
    """Any other value of `publish` is the project's own business, unless it looks like a typing mistake."""
    given = (config.get("publish"), (config.get("meta") or {}).get("publish"))
    if given[0] not in PUBLISH and (hint := suggest(str(given[0]).lower(), PUBLISH)):
        raise UsageError(f"{file}: publish is '{given[0]}'.{hint}")
    return next((value for value in given if value in PUBLISH), None)


def _comments(props: Props) -> dict[str, str]:
    """The descriptions that `persist_docs` stores, by column, with "" for the table."""
    wanted = props["config"].get("persist_docs") or {}
    described = {"": props} if wanted.get("relation") else {}
    described |= props.get("columns", {}) if wanted.get("columns") else {}
    return {name: each["description"] for name, each in described.items() if each.get("description")}


def _unquoted(props: Props) -> tuple[str, ...]:
    written = props.get("relation_name") or ""
    is_quoted = {"schema": f'"{props["schema"]}".' in written, "name": written.endswith('"')}
    return tuple(part for part in is_quoted if written and not is_quoted[part])


def _has_foreign_keys(props: Props) -> bool:
    holders = (props, *props.get("columns", {}).values())
    kinds = {constraint["type"] for holder in holders for constraint in holder.get("constraints") or ()}
    is_enforced = (props["config"].get("contract") or {}).get("enforced")
    in_hooks = any("references" in hook["sql"].lower() for hook in props["config"].get("post-hook") or ())
    return in_hooks or bool(is_enforced and "foreign_key" in kinds)


def _is_blank(props: Props) -> bool:
    """dbt skips a model or a test whose file is empty."""
    return props["resource_type"] in ("model", "test") and not props["raw_code"].strip()


def _freshness(props: Props, query: tuple[str, ...] | str) -> Freshness | None:
    def seconds(limit: Mapping[str, Any] | None) -> float | None:
        if not limit or limit.get("count") is None:
            return None
        return limit["count"] * _PERIOD_SECONDS[limit["period"]]

    declared = props.get("freshness") or {}
    error_after, warn_after = seconds(declared.get("error_after")), seconds(declared.get("warn_after"))
    if error_after is None and warn_after is None:
        return None
    if isinstance(query, str):
        return Freshness(error_after, warn_after, problem=query)
    return Freshness(error_after, warn_after, props.get("loaded_at_field"), declared.get("filter"), query)
