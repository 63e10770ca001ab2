"""From the text of `pipelines.toml` to a `Config`, with errors that say where and why."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError

from pipelines.config.registry import DEFAULT_TYPE, engine_spec, engine_types, installed_specs, migrations
from pipelines.core.config import (
    Config,
    ProjectConfig,
    ScheduleConfig,
    Section,
    StreamConfig,
    TextList,
    TransferConfig,
)
from pipelines.core.errors import UsageError, suggest
from pipelines.core.graph import make_key, split_key
from pipelines.core.settings import EngineSettings, UnknownType
from pipelines.core.spec import Migration

Model = TypeVar("Model", bound=BaseModel)
Tables = dict[str, dict[str, Any]]
Entry = tuple[str, str, dict[str, Any]]  # a table's name, its place in the file, and its keys


class _Overlay(Section):
    """An `[env.NAME]` table. Its entries are validated only if that environment is used."""

    engines: Tables = {}
    projects: Tables = {}
    streams: Tables = {}
    transfers: Tables = {}
    schedules: Tables = {}
    defer: bool | None = None
    branch_may_write: TextList = ()


class _Document(_Overlay):
    """The whole file."""

    env: Tables = {}
    protected_branches: TextList = ("main", "master")
    definitions: str | None = None


def parse_config(
    text: str, file: Path, env: str | None, environ: Mapping[str, str], *, placeholders: bool = False
) -> Config:
    """With `placeholders`, an unset variable gets a made-up value: enough to compile, not to connect."""
    return _Parser(file, environ, placeholders).parse(text, env)


def _child(where: str, name: object) -> str:
    spelt = str(name) if re.fullmatch(r"[\w-]+", str(name)) else f'"{name}"'
    return f"{where}.{spelt}" if where else spelt


class _Parser:
    """Reads one file. Each `where` is a place in it, such as engines.main.path, for error messages."""

    def __init__(self, file: Path, environ: Mapping[str, str], placeholders: bool) -> None:
        self.file = file
        self.environ = environ
        self.placeholders = placeholders
        self.variables: dict[str, bool] = {}
        self.warnings: list[str] = []

    def fail(self, where: str, problem: str) -> NoReturn:
        raise UsageError(f"{self.file}: {where}: {problem}" if where else f"{self.file}: {problem}") from None

    def parse(self, text: str, env: str | None) -> Config:
        try:
            raw = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            self.fail("", f"not valid TOML: {error}. Use straight quotes, plain spaces, and / in paths.")
        if "protected_branches" in raw:
            raw["protected_branches"] = self.resolve(raw["protected_branches"], "protected_branches")
        document = self.validate(_Document, raw, "")
        overlays = {name: self.validate(_Overlay, t, _child("env", name)) for name, t in document.env.items()}
        # Production needs no overlay: `--env prod` alone asks for plain names.
        if env and env != "prod" and env not in overlays:
            self.fail("", f"there is no [env.{env}] overlay.{suggest(env, [*overlays, 'prod'])}")
        overlay = overlays.get(env or "", _Overlay())

        def entries(section: str) -> Iterable[Entry]:
            base, over = getattr(document, section), getattr(overlay, section)
            for name in {**base, **over}:
                where = _child(f"env.{env}.{section}" if name in over else section, name)
                inherited = {} if section == "engines" and name in over else base.get(name, {})
                table = {**inherited, **over.get(name, {})}
                table = self.without_leftovers(table, where) if section == "engines" else table
                yield name, where, self.resolve(table, where)

        engines = self.engines = {name: self.engine(name, t, where) for name, where, t in entries("engines")}
        if not engines:
            self.fail("", f'no engine is defined. Add [engines.main] with type = "{DEFAULT_TYPE}".')
        # Each engine's tables in all environments, with the one in use first.
        layers = (overlay, document, *overlays.values())
        definitions = {name: [layer.engines.get(name, {}) for layer in layers] for name in engines}
        self.origins = {name: found for name in engines if (found := _origin(definitions[name]))}
        production = overlays.get("prod", _Overlay())
        in_production = production.projects
        projects = {name: self.project(name, t, where) for name, where, t in entries("projects")}
        places = {"branch_may_write": document, f"env.{env}.branch_may_write": overlay}
        writable = [self.writable(each, where) for where, t in places.items() for each in t.branch_may_write]
        return Config(
            file=self.file,
            env=env,
            engines=engines,
            projects=projects,
            streams={
                key: self.validate(StreamConfig, table, where)
                for key, where, table in self.keyed(entries("streams"))
            },
            transfers={k: self.transfer(k, t, where) for k, where, t in self.keyed(entries("transfers"))},
            schedules={
                self.name(name, where): self.validate(ScheduleConfig, table, where)
                for name, where, table in entries("schedules")
            },
            protected_branches=document.protected_branches,
            defer=self.defer(overlay, document),
            production_targets={
                name: str(
                    {**document.projects.get(name, {}), **in_production.get(name, {})}.get("target") or "prod"
                )
                for name in {**document.projects, **overlay.projects}
            },
            production_engines={
                name: _production_engine(name, project.engine, document, overlays, env)
                for name, project in projects.items()
            },
            database_aliases={
                name: _declared_databases(definitions[name])
                for name, engine in engines.items()
                if not engine.capabilities.shared
            },
            migrations={name: migration for name, (migration, _) in self.origins.items()},
            variables=self.variables,
            warnings=tuple(self.warnings),
            definitions=self.module(document.definitions),
            branch_may_write=tuple(entry for entry, is_file in writable if not is_file),
            branch_may_write_files=tuple(entry for entry, is_file in writable if is_file),
        )

    def module(self, name: str | None) -> str | None:
        if name is not None and (name.endswith(".py") or not all(map(str.isidentifier, name.split(".")))):
            self.fail("definitions", f"'{name}' is not the name of a module. Write it as in team.defs.")
        return name

    def defer(self, *layers: _Overlay) -> bool:
        """The first that is set of PIPELINES_DEFER, which --defer sets, and the layers' `defer` keys."""
        given = self.validate(
            _Overlay, {"defer": self.environ.get("PIPELINES_DEFER") or None}, "PIPELINES_DEFER"
        )
        return next((layer.defer for layer in (given, *layers) if layer.defer is not None), False)

    def without_leftovers(self, table: dict[str, Any], where: str) -> dict[str, Any]:
        """Drops, with a warning, the keys that remain from an engine's former type."""
        origin = _origin([table])
        if not (origin and (leftovers := origin[0].leftover_keys(table))):
            return table
        self.warnings.append(f"{where} {origin[0].warning.format(keys=', '.join(leftovers))}")
        return {key: value for key, value in table.items() if key not in leftovers}

    def resolve(self, value: Any, where: str) -> Any:
        """Replaces each `{ env = "NAME" }` with the variable's value."""
        if isinstance(value, list):
            return [self.resolve(item, where) for item in value]
        if not isinstance(value, dict):
            return value
        # A table of vars may hold a var that is called env.
        is_reference = isinstance(value.get("env"), str) and value.keys() <= {"env", "default"}
        if not is_reference or where.endswith(".vars"):
            return {name: self.resolve(item, _child(where, name)) for name, item in value.items()}
        variable, required = value["env"], "default" not in value
        self.variables[variable] = required or self.variables.get(variable, False)
        if variable in self.environ or not required:
            return self.environ.get(variable, value.get("default"))
        if not self.placeholders:
            self.fail(where, f"the environment variable {variable} is not set. Set it, or give a default.")
        return "1" if where.endswith((".port", ".threads")) else "not-set-at-build"

    def validate(self, model: type[Model], table: Mapping[str, Any], where: str) -> Model:
        try:
            return model.model_validate(table)
        except ValidationError as error:
            # A misspelt key is also reported as a missing one; the misspelling is the cause.
            first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        name = str(first["loc"][0]) if first["loc"] else ""
        if first["type"] == "extra_forbidden":
            known = [field.alias or field_name for field_name, field in model.model_fields.items()]
            self.fail(where, f"unknown key '{name}'.{suggest(name, known) or ' Known: ' + ', '.join(known)}")
        if first["type"] == "missing":
            self.fail(where, f"the key '{name}' is required.")
        for part in first["loc"]:
            where = _child(where, part)
        if first["type"] == "dict_type":
            self.fail(where, f"this must be a table, written as [{where}] above its keys.")
        self.fail(where, first["msg"].removeprefix("Value error, ").rstrip(".") + ".")

    def name(self, name: str, where: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
            self.fail(where, "a name may hold only letters, digits, _ and -. Rename it.")
        return name

    def path(self, text: str, where: str) -> str:
        try:
            return str((self.file.parent / Path(text.replace("\\", "/")).expanduser()).resolve())
        except (RuntimeError, ValueError) as error:
            self.fail(where, f"{text!r} is not a path: {str(error).rstrip('.')}. Correct it.")

    def engine(self, name: str, table: dict[str, Any], where: str) -> EngineSettings:
        self.name(name, where)
        choices = f"Use the name of a dbt adapter, or one of: {', '.join(engine_types())}."
        if "type" not in table:
            misspelt = next((key for key in table if suggest(key, ["type"])), None)
            cause = f"unknown key '{misspelt}'. Did you mean 'type'?" if misspelt else "'type' is required."
            self.fail(where, f"{cause} {choices}")
        engine_type = str(table["type"]).lower()
        try:
            settings = engine_spec(engine_type).settings
            table = settings.with_defaults(name, {**table, "type": engine_type})
        except UnknownType as error:
            self.fail(where, f"unknown type '{table['type']}'. " + f"{error} {choices}".lstrip())
        except (UsageError, ValueError) as error:
            self.fail(where, str(error))
        table = settings.with_paths(table, lambda key, path: self.path(path, _child(where, key)))
        return self.validate(settings, table, where)

    def known_engine(self, name: str, where: str) -> None:
        if name not in self.engines:
            self.fail(where, f"there is no engine '{name}'.{suggest(name, self.engines) or ' Define it.'}")

    def project(self, name: str, table: dict[str, Any], where: str) -> ProjectConfig:
        self.name(name, where)
        if len(self.engines) == 1:
            table = {"engine": next(iter(self.engines)), **table}
        if "schema" not in table and (origin := self.origins.get(str(table.get("engine")))):
            migration, definition = origin
            if schema := migration.default_schema(definition):
                table["schema"] = self.resolve(schema, _child(where, "schema"))
        if (engine := self.engines.get(str(table.get("engine")))) and engine.project_schema:
            table = {"schema": engine.project_schema, **table}
        if isinstance(table.get("path"), str):
            table["path"] = self.path(table["path"], _child(where, "path"))
        project = self.validate(ProjectConfig, table, where)
        self.known_engine(project.engine, where)
        if engine and table.get("publish") == "checked" and not engine.capabilities.holds_back:
            self.warnings.append(
                f"{where}: engine '{project.engine}' cannot hold back a write, so readers see each build "
                "before its checks run. A failed check still stops what comes after it."
            )
        return project

    def key(self, key: str, where: str) -> str:
        try:
            engine, relation = split_key(key)
        except UsageError as error:
            self.fail(where, str(error))
        self.known_engine(engine, where)
        if self.engines[engine].is_default_database(relation.database):
            relation = relation._replace(database=None)
        return make_key(engine, relation)

    def writable(self, entry: str, where: str) -> tuple[str, bool]:
        """An entry of `branch_may_write`, and whether it is a path or a URL."""
        if "://" in entry:
            return entry.rstrip("/"), True
        if entry.startswith(("/", "./", "../", "~")):
            return self.path(entry, where), True
        engine, *parts = entry.split("/")
        if not (1 <= len(parts) <= 3 and all(parts)) or "*" in entry:
            self.fail(where, f"write '{entry}' as engine/schema, engine/schema/table, or ./folder.")
        self.known_engine(engine, where)
        return entry, False

    def keyed(self, entries: Iterable[Entry]) -> Iterable[Entry]:
        """Gives each asset key its canonical spelling, and refuses two entries for one table."""
        seen: dict[str, str] = {}
        for spelt, where, table in entries:
            key = self.key(spelt, where)
            if seen.setdefault(key, where) != where:
                self.fail(where, f"{seen[key]} names the same table. Remove one, or spell them alike.")
            yield key, where, table

    def transfer(self, key: str, table: dict[str, Any], where: str) -> TransferConfig:
        if not (engine := self.engines[split_key(key)[0]]).capabilities.takes_transfers:
            self.fail(
                where,
                f"an engine of type {engine.type} can be a transfer's source, but not its destination. "
                "Load that table with the warehouse's own tools, and declare it as a source or a stream.",
            )
        transfer = self.validate(TransferConfig, table, where)
        return transfer.model_copy(update={"source": self.key(transfer.source, _child(where, "from"))})


def _origin(definitions: list[dict[str, Any]]) -> tuple[Migration, dict[str, Any]] | None:
    """The first of an engine's tables that a migration recognizes, with that migration."""
    return next(
        ((each, table) for each in migrations() for table in definitions if each.recognizes(table)), None
    )


def _production_engine(
    project: str, engine: str, document: _Document, overlays: Mapping[str, _Overlay], env: str | None
) -> dict[str, str]:
    """Where no [env.prod] exists and only a local file is in use, another overlay stands for production."""

    def table_in(name: str | None) -> dict[str, Any]:
        overlay = overlays.get(name or "", _Overlay())
        keys = {**document.projects.get(project, {}), **overlay.projects.get(project, {})}
        return {**document.engines, **overlay.engines}.get(str(keys.get("engine", engine)), {})

    def is_local(table: dict[str, Any]) -> bool:
        return str(table.get("type", DEFAULT_TYPE)).lower() == DEFAULT_TYPE

    table = table_in("prod")
    if "prod" not in overlays and is_local(table):
        names = sorted(overlays, key=lambda name: not name.lower().startswith(("prod", "prd")))
        others = map(table_in, names if is_local(table_in(env)) else ())
        table = next((other for other in others if not is_local(other)), table)
    found = {"type": table.get("type"), "database": min(_declared_databases([table]), default=None)}
    found["location"] = table.get("location")
    return {key: value for key, value in found.items() if isinstance(value, str)}


def _declared_databases(definitions: list[dict[str, Any]]) -> frozenset[str]:
    """The default databases that an engine's tables name. Only the table in use has been validated."""
    return frozenset(
        value
        for spec in installed_specs()
        for table in definitions
        for key, value in table.items()
        if spec.settings.aliases.get(key, key) == spec.settings.database_key and isinstance(value, str)
    )
