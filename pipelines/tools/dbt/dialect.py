"""Which SQL a dbt project is written in, and what that means on the engine in use."""

import re
from pathlib import Path
from typing import NamedTuple

import yaml

from pipelines.config.registry import DEFAULT_TYPE, engine_spec, engine_types
from pipelines.core.config import Config
from pipelines.core.errors import UsageError, suggest
from pipelines.core.implicit import Input, InputKind
from pipelines.core.settings import EngineSettings
from pipelines.files import source_files

# Builds and tests record this where it could change, so that they run again if it does.
DIALECT = Input(InputKind.DEFINITION, ("dialect",))
_CODE_FOLDERS = {
    "model-paths": "models",
    "macro-paths": "macros",
    "snapshot-paths": "snapshots",
    "test-paths": "tests",
}
_COMMENT = re.compile(rb"\{#.*?#\}|^[ \t]*#[^\n]*", re.DOTALL | re.MULTILINE)
_TYPE = r"""(target\.type|target\[.type.\]|target\.get\(.type.\)|adapter\.type\(\))"""
# The ways in which dbt code provides for one type of engine, which takes the place of ENGINE.
_PROVISIONS = (
    rf"""{_TYPE}(\s*\|\s*\w+|\.lower\(\))*\s*(==|!=|(not\s+)?in\b)[^%}}]*['"]ENGINE['"]""",
    rf"""['"]ENGINE['"]\s*(==|!=|(not\s+)?in\b)\s*{_TYPE}""",
    r"\{%-?\s*macro\s+ENGINE__",
    r"""\{%-?\s*materialization\b[^%]*adapter\s*=\s*['"]ENGINE['"]""",
)


class Dialect(NamedTuple):
    """How a project's SQL reaches its engine. By default it is sent as it is written."""

    stand_in: EngineSettings | None = None  # if it is translated, the connection that dbt believes it has
    warning: str = ""  # why its answers may not be production's
    refusal: str = ""  # why it must not run
    can_be_translated: bool = False  # under this `dialect` or another


def dialect_of(config: Config, name: str) -> Dialect:
    project = config.projects[name]
    engine, production = config.engines[project.engine], config.production_engines.get(name, {})
    production_type = str(production.get("type", engine.type)).lower()
    dialect, known = project.dialect or production_type, [*engine_types(), engine.type, production_type]
    if dialect not in known:
        raise UsageError(
            f"{config.file}: projects.{name}.dialect: unknown dialect '{dialect}'.{suggest(dialect, known)} "
            f"Use one of: {', '.join(dict.fromkeys(known))}."
        )
    stand_ins = {
        each: engine_spec(each).dbt_stand_in(engine, production)
        for each in (dialect, production_type)
        if each in engine_types()
    }
    as_written = Dialect(can_be_translated=any(stand_ins.values()))
    # A project that is written for the local engine is written for its production engine too.
    if dialect in (engine.type, engine.capabilities.dialect, DEFAULT_TYPE):
        return as_written
    if not project.dialect and _is_written_for(engine.type, project.path, config.root):
        return as_written
    if stand_in := stand_ins.get(dialect):
        return Dialect(stand_in, can_be_translated=True)
    problem = (
        f"The project '{name}' is written in {dialect}'s SQL, which is not translated for {engine.type}. "
        f"On engine '{project.engine}', the same SQL may give other answers than in production. "
        f'Use an engine of type "{dialect}", or if the project is written for both, set '
        f'dialect = "{DEFAULT_TYPE if engine.type == DEFAULT_TYPE else engine.type}" in [projects.{name}].'
    )
    return Dialect(refusal=problem) if project.dialect else Dialect(warning=problem)


def _is_written_for(engine_type: str, folder: Path, root: Path) -> bool:
    """Whether the project has a target of this type, or its own code provides for one."""
    project = _read(folder / "dbt_project.yml")
    profile = str(_entry(project, "profile"))
    for place in (folder, root):
        outputs = _entry(_read(place / "profiles.yml"), profile, "outputs")
        if isinstance(outputs, dict) and any(
            _entry(each, "type") == engine_type for each in outputs.values()
        ):
            return True
    test = re.compile("|".join(_PROVISIONS).replace("ENGINE", engine_type).encode())
    listed = {default: _entry(project, key) for key, default in _CODE_FOLDERS.items()}
    paths = (
        path
        for default, given in listed.items()
        for path in (given if isinstance(given, list) else [default])
    )
    folders = filter(Path.is_dir, (folder / str(path) for path in paths))
    files = [*folder.glob("*.yml"), *(Path(file.path) for each in folders for file in source_files(each))]
    texts = (file.read_bytes() for file in files)
    return any(engine_type.encode() in text and test.search(_COMMENT.sub(b"", text)) for text in texts)


def _read(file: Path) -> object:
    try:
        return yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError):  # dbt reports a broken project, and reads no profile
        return None


def _entry(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
