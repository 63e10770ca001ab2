"""A dbt project's part of the graph, parsed once and cached until something it read changes."""

import os
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from pipelines.config.registry import default_engine, engine_types
from pipelines.config.variables import spellings
from pipelines.core.builder import Builder, RunContext
from pipelines.core.config import Config
from pipelines.core.fingerprints import fingerprint
from pipelines.core.footprint import WORKING_DIRECTORY, Footprint
from pipelines.core.graph import Fragment, Relation, make_key
from pipelines.core.lineage import Renderer
from pipelines.core.naming import Names
from pipelines.core.requests import Request
from pipelines.core.secrets import has_secret, redact_within
from pipelines.core.workspace import LoadedProject
from pipelines.files import files_digest, files_stamp, write_atomically
from pipelines.tools.dbt.definitions import Definitions
from pipelines.tools.dbt.dialect import DIALECT, dialect_of
from pipelines.tools.dbt.settings import DbtSettings
from pipelines.tools.dbt.variables import refuse_variables

if TYPE_CHECKING:
    from pipelines.tools.dbt.internals.invocation import Manifest
    from pipelines.tools.dbt.internals.runner import NodeRunner


PROFILE = "profile"  # begins the path of a definition that is one of the engine's keys
_READ_WHEN_PARSING = [
    name for flag in ("WARN_ERROR", "WARN_ERROR_OPTIONS", "FAIL_FAST") for name in spellings(flag)
]


@dataclass(frozen=True)
class _Parsed:
    """What is cached of a parse."""

    folders: tuple[Path, ...]
    digest: str  # of the files in `folders`, the project's top-level YAML, and its vars
    variables: Mapping[str, str]  # a hash of each environment variable that the project reads
    fragment: Fragment
    keys: Mapping[str, str]  # by dbt's unique id
    manifest: bytes
    reads_secret: bool
    keeps_turn: bool  # it has on-run-start hooks or Python models, during which dbt cannot step aside
    definitions: Definitions
    fails_fast: bool = False


@cache
def _own_code() -> str:
    """A hash of the code that shapes a parse. Any installed engine may define a materialization."""
    here = Path(__file__).parent
    modules = [point.module for point in (*engine_types().values(), default_engine())]
    engines = [_package_digest(module) for module in sorted(modules)]
    folders = [files_digest(folder) for folder in (here, here.parents[1] / "core", here.parents[1] / "sql")]
    return fingerprint(folders, (here.parent / "sql_inputs.py").read_bytes(), engines, version("dbt-core"))


def _package_digest(module: str) -> str:
    """A hash of the package that a module is in, or of the module if it is in none. It is not imported."""
    spec = find_spec(module)
    assert spec and spec.origin
    file = Path(spec.origin)
    return files_digest(file.parent) if spec.parent else fingerprint(file.read_bytes())


def settings_for(config: Config, name: str) -> DbtSettings:
    """The project's settings. Each variant of them gets a `work_dir`, and so a cache, of its own."""
    project = config.projects[name]
    connection = config.engines[project.engine]
    target = project.target or config.env or "dev"
    dialect = dialect_of(config, name)
    aliases = (
        dialect.stand_in and dialect.stand_in.model_dump(),
        sorted(config.database_aliases.get(project.engine, ())),
        project.engine in config.migrations,
        config.production_targets[name],
    )
    # `model_dump` masks secrets, so a new password neither shows here nor costs a parse.
    # All values of `--vars` share a folder, as a job may pass a new one each day.
    keys = project.model_dump(exclude={"vars"} if config.has_command_vars else None)
    identity = fingerprint(keys, connection.model_dump(), target, aliases, _own_code())
    work_dir = config.cache_dir / "dbt" / f"{name}-{identity}"
    return DbtSettings(
        project.path, work_dir, connection, project.target_schema, target, project.vars, dialect
    )


def _variables(names: Iterable[str]) -> dict[str, str]:
    return {name: fingerprint(os.environ.get(name)) for name in names}


class DbtProject(LoadedProject):
    """A parsed dbt project. dbt is imported only if the cache is out of date, or once a node is run."""

    def __init__(self, config: Config, name: str) -> None:
        self.name = name
        self.settings = settings_for(config, name)
        self._config = config
        self._stamp: object = None
        self._cache_file = self.settings.work_dir / "parsed.pickle"
        self._parsed = self._cached() or self._parse()
        self.fragment = self._parsed.fragment
        self.keys = self._parsed.keys
        self.definitions = self._parsed.definitions
        self.definition_hash = cache(self._definition_hash)  # type: ignore[method-assign]
        self.encoded_manifest = self._parsed.manifest
        self.reads_secret = self._parsed.reads_secret  # so nothing that it renders is written to a file
        # Loading a manifest takes seconds, so the runner is kept, with the names that it was made for.
        self.last_runner: tuple[Names, NodeRunner] | None = None
        self.fails_fast = self._parsed.fails_fast
        self.results: list[list[Any]] | None = None  # if set, it gets the results of each dbt invocation

    def refuse_environment(self, request: Request) -> None:
        refuse_variables(self.settings, request)

    def _definition_hash(self, path: tuple[str, ...]) -> str:
        if path[0] == PROFILE:
            return fingerprint(redact_within(getattr(self.settings.connection, path[1], None)))
        return self.settings.adapter.type if path == DIALECT.subject else self.definitions.hash(path)

    def is_current(self) -> bool:
        return self._stamp == self._take_stamp(self._parsed.folders)

    def manifest(self) -> "Manifest":
        """A new copy of the manifest that `fragment` was made from."""
        from pipelines.tools.dbt.internals.invocation import decode_manifest

        return decode_manifest(self._parsed.manifest)

    def compiled(self) -> dict[str, Any]:
        from pipelines.tools.dbt.internals.invocation import manifest_json

        return manifest_json(self.manifest())

    def footprint(self) -> Footprint:
        from pipelines.tools.dbt.backend import backend_of
        from pipelines.tools.dbt.internals.invocation import ALONE

        backend = backend_of(self.settings)
        in_folder = [WORKING_DIRECTORY] * backend.adapter_overrides.needs_project_folder
        own = Footprint(takes=frozenset([self.settings.work_dir, *in_folder]), uses=ALONE.takes)
        return own if backend.steps_aside and not self._parsed.keeps_turn else own | ALONE

    def translated(self, translator: object) -> Fragment:
        from pipelines.tools.dbt.translation import translated

        return translated(self.fragment, self.compiled(), translator)

    def builder(self, run: RunContext) -> Builder:
        from pipelines.tools.dbt.builder import DbtBuilder

        return DbtBuilder(run, self)

    def renderer(self) -> Renderer:
        from pipelines.tools.dbt.backend import backend_of
        from pipelines.tools.dbt.internals.invocation import Invocation
        from pipelines.tools.dbt.internals.rendering import DbtRenderer

        engine = self._config.projects[self.name].engine

        def key_of(table: Relation) -> str:
            return make_key(
                engine, table._replace(database=self._config.key_database(engine, table.database))
            )

        invocation = Invocation(self.settings, backend_of(self.settings).adapter_overrides)
        return DbtRenderer(invocation, self.encoded_manifest, self.fragment.nodes, key_of)

    def _top_files(self) -> list[tuple[str, str]]:
        folder = self.settings.folder
        files = sorted([*folder.glob("*.yml"), *folder.glob(".dbtignore")])
        return [(file.name, fingerprint(file.read_bytes())) for file in files]

    def _take_stamp(self, folders: Iterable[Path]) -> object:
        return self._top_files(), [files_stamp(folder) for folder in folders if folder.is_dir()]

    def _digest(self, folders: Iterable[Path]) -> str:
        self._stamp = self._take_stamp(folders)  # taken first, so that an edit during the parse is noticed
        files = [folder.is_dir() and files_digest(folder) for folder in folders]
        return fingerprint(self._top_files(), files, self.settings.vars)

    def _cached(self) -> _Parsed | None:
        try:
            parsed: _Parsed = pickle.loads(self._cache_file.read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        same_variables = parsed.variables == _variables(parsed.variables)
        return parsed if same_variables and parsed.digest == self._digest(parsed.folders) else None

    def _parse(self) -> _Parsed:
        from pipelines.tools.dbt.backend import backend_of
        from pipelines.tools.dbt.fragment import ManifestReader
        from pipelines.tools.dbt.internals.invocation import Invocation, encode_manifest, manifest_json
        from pipelines.tools.dbt.internals.offline import render_offline

        self.settings.work_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(self.settings.work_dir / "parse.lock"):
            if parsed := self._cached():  # another process parsed it while this one waited
                return parsed
            invocation = Invocation(self.settings, backend_of(self.settings).adapter_overrides)
            folders = invocation.source_folders()
            digest = self._digest(folders)
            manifest, inputs = invocation.parse()
            render = partial(render_offline, invocation, manifest)
            reader = ManifestReader(
                self._config, self.name, manifest_json(manifest), inputs, render, self.settings
            )
            read = {*inputs.environment_variables, *reader.environment_variables}
            reads_secret = has_secret([*map(os.environ.get, read), str(self.settings.vars or "")])
            variables, encoded = _variables({*read, *_READ_WHEN_PARSING}), encode_manifest(manifest)
            keeps_turn = any(
                "on-run-start" in node.tags or getattr(node, "language", "") == "python"
                for node in manifest.nodes.values()
            )
            parsed = _Parsed(
                folders,
                digest,
                variables,
                reader.fragment,
                reader.keys,
                encoded,
                reads_secret,
                keeps_turn,
                reader.definitions,
            )
            parsed = replace(parsed, fails_fast=invocation.flags.FAIL_FAST)
            # A macro may have put the secret into the manifest in any form.
            if not reads_secret:
                write_atomically(self._cache_file, pickle.dumps(parsed))
            return parsed
