"""Finds the dbt and Dataform projects under a folder, and writes the configuration that joins them."""

import os
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit

from pipelines.cli.scaffold.files import refuse_existing
from pipelines.cli.scaffold.profiles import Profile, Table, dataform_profile, dbt_profile, read_yaml
from pipelines.config.registry import DEFAULT_TYPE, engine_spec, engine_types
from pipelines.core.errors import UsageError
from pipelines.example import project_folder
from pipelines.files import source_files
from pipelines.tools.loader import MARKERS, project_tool
from pipelines.workspace import CONFIG_NAME

_MAX_DEPTH = 5
_SKIPPED_FOLDERS = ("dbt_packages", "dbt_modules", "node_modules", "target", "logs", "venv", "site-packages")
_EXAMPLE_PROJECTS = ("dbt_project", "dataform_project", "python_project")
_SAME_ENGINE_KEYS = ("type", "account", "host", "port", "api_server", "path", "http_path")
_SAME_DATABASE_KEYS = ("dbname", "database", "catalog", "project")
# Of the ways in which DuckDB answers otherwise than these engines, it has settings for two.
_LIKE_POSTGRES = {"postgres", "risingwave"}
_AS_POSTGRES = {"integer_division": True, "default_null_order": "postgres"}
_FOOTER = """
# To rebuild whenever a table that something else writes has changed:
# [streams."{engine}/raw/events"]
# cursor = "loaded_at"
"""


@dataclass
class _Engine:
    """An engine of the configuration that is being written."""

    local_file: Path | None = None
    local: Table = field(default_factory=lambda: {"type": DEFAULT_TYPE})
    production: Table | None = None

    def suits(self, profile: Profile) -> bool:
        """Projects share an engine unless their profiles disagree, as that is what joins their graphs."""
        if self.production and profile.production:
            keys = (*_SAME_ENGINE_KEYS, *_SAME_DATABASE_KEYS)
            return all(self.production.get(key) == profile.production.get(key) for key in keys)
        return not (self.local_file and profile.local_file) or self.local_file == profile.local_file


def example_files(root: Path) -> dict[str, bytes]:
    refuse_existing(root, [CONFIG_NAME, *_EXAMPLE_PROJECTS])
    source = project_folder()
    paths = [
        Path(file.path)
        for name in _EXAMPLE_PROJECTS
        for file in source_files(source / name, _SKIPPED_FOLDERS)
    ]
    return {
        **{path.relative_to(source).as_posix(): path.read_bytes() for path in sorted(paths)},
        **_with_config((source / CONFIG_NAME).read_bytes()),
    }


def adopting_files(root: Path) -> tuple[dict[str, bytes], list[str]]:
    """The files to write, and what to tell the user."""
    refuse_existing(root, [CONFIG_NAME])
    found = find_projects(root)
    if not found:
        raise UsageError(
            f"No dbt or Dataform project was found under {root}: no folder has {' or '.join(MARKERS)}. "
            "Run this at or above your projects, or try `pipelines init --example`."
        )
    engines: dict[str, _Engine] = {}
    projects: dict[str, Table] = {}
    overlays: dict[str, Table] = {}
    profiles: dict[str, Profile] = {}
    for folder, tool in found.items():
        name = _unique_name(folder.name, projects)
        profile = dbt_profile(folder, root) if tool == "dbt" else dataform_profile(folder)
        engine_name = next((key for key, engine in engines.items() if engine.suits(profile)), None)
        engine_name = engine_name or _unique_name(name if engines else "warehouse", engines)
        engine = engines.setdefault(engine_name, _Engine())
        engine.local_file = engine.local_file or profile.local_file
        engine.local = _merged(engine.local, profile.local, profile.notes)
        engine.production = _merged(engine.production or {}, profile.production or {}, profile.notes)
        projects[name], overlays[name] = {"path": folder, "engine": engine_name}, {}
        if isinstance(profile.schema, dict) and "default" not in profile.schema:
            overlays[name]["schema"] = profile.schema  # local work must need no variables
        elif profile.schema:
            projects[name]["schema"] = profile.schema
        if profile.target not in (None, "prod"):
            overlays[name]["target"] = profile.target
        profiles[name] = profile

    notes = []
    for name, profile in profiles.items():
        folder, production = projects[name]["path"], engines[projects[name]["engine"]].production
        if (tool := found[folder]) == "dbt" and production:
            _settle_dialect(projects[name], profile, production["type"])
        notes.append(f"Found the {tool} project '{name}' in {_toml_value(folder, root)}/")
        notes += [f"  Note: {note}" for note in profile.notes]

    for engine_name, engine in engines.items():
        own = [name for name in projects if projects[name]["engine"] == engine_name]
        if all(profiles[name].types and profiles[name].types <= _LIKE_POSTGRES for name in own):
            engine.local["settings"] = _AS_POSTGRES

    tables = {
        **{
            f"engines.{name}": {**e.local, "path": e.local_file or e.local.get("path")}
            for name, e in engines.items()
        },
        **{f"projects.{name}": table for name, table in projects.items()},
        **{f"env.prod.engines.{name}": e.production for name, e in engines.items() if e.production},
        **{f"env.prod.projects.{name}": table for name, table in overlays.items() if table},
    }
    text = "\n".join(
        f"[{title}]\n" + tomlkit.dumps({k: _toml_value(v, root) for k, v in table.items() if v is not None})
        for title, table in tables.items()
    )
    return _with_config((text + _FOOTER.format(engine=next(iter(engines)))).encode()), notes


def _settle_dialect(project: Table, profile: Profile, written_for: str) -> None:
    """Says what becomes of the project's SQL on the local engine, and writes that down if it is known."""
    local = engine_spec(DEFAULT_TYPE).settings.model_construct(path=Path("local"))
    if DEFAULT_TYPE in profile.types:
        project |= {} if written_for == DEFAULT_TYPE else {"dialect": DEFAULT_TYPE}
    elif written_for in engine_types() and engine_spec(written_for).dbt_stand_in(local, {}):
        project["dialect"] = written_for
        profile.notes.append(
            f"its SQL is translated from {written_for} for the local DuckDB file, which needs the package "
            f"dbt-{written_for}. `pipelines pull --from prod` copies samples of its sources there."
        )
    else:
        profile.notes.append(
            f"its SQL is {written_for}'s, and is not translated. The local DuckDB file may refuse it, or "
            f"give other answers. For production's answers, develop on an engine of type {written_for}. "
            f'If it is written for both, set dialect = "{DEFAULT_TYPE}" on the project.'
        )


def _merged(first: Table, second: Table, notes: list[str]) -> Table:
    """The keys of two profiles whose projects share an engine."""
    merged = dict(first)
    for key, value in second.items():
        kept = merged.setdefault(key, value)
        if isinstance(kept, list) and isinstance(value, list):
            merged[key] = kept + [item for item in value if item not in kept]
        elif isinstance(kept, dict) and isinstance(value, dict) and "env" not in {*kept, *value}:
            merged[key] = _merged(kept, value, notes)
        elif kept != value:
            notes.append(
                f"its '{key}' was left out, as it shares its engine with a project that has another."
            )
    return merged


def find_projects(root: Path) -> dict[Path, str]:
    """Each project's folder and tool. Packages, and test projects within a project, are not projects."""
    found: dict[Path, str] = {}
    for path, children, _ in os.walk(root):
        folder = Path(path)
        deeper = len(folder.relative_to(root).parts) < _MAX_DEPTH
        children[:] = sorted(
            name for name in children if deeper and name[0] != "." and name not in _SKIPPED_FOLDERS
        )
        tool = project_tool(folder) if os.access(folder, os.X_OK) else None
        if tool and not any(found.get(parent) == tool for parent in folder.parents):
            found[folder] = tool
    packages = {
        (folder / package["local"]).resolve()
        for folder in found
        for file in (folder / "packages.yml", folder / "dependencies.yml")
        if file.is_file()
        for package in read_yaml(file).get("packages") or ()
        if isinstance(package, dict) and "local" in package
    }
    return {folder: tool for folder, tool in found.items() if folder not in packages}


def _with_config(config: bytes) -> dict[str, bytes]:
    return {
        CONFIG_NAME: config,
        "workspace.yaml": (project_folder() / "workspace.yaml").read_bytes(),
        ".pipelines/.gitignore": b"*\n",
    }


def _unique_name(wanted: str, taken: Collection[str]) -> str:
    plain = unicodedata.normalize("NFKD", wanted).encode("ascii", "ignore").decode().lower()
    name = "_".join(re.findall("[a-z0-9]+", plain)) or "project"
    return next(each for n in count(1) if (each := f"{name}_{n}" if n > 1 else name) not in taken)


def _toml_value(value: Any, root: Path) -> Any:
    if isinstance(value, Path):
        return (value.relative_to(root) if value.is_relative_to(root) else value).as_posix()
    if isinstance(value, dict):
        inline = tomlkit.inline_table()
        inline.update({key: _toml_value(item, root) for key, item in value.items()})
        return inline
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(_toml_value(item, root) for item in value)
        return array
    return value
