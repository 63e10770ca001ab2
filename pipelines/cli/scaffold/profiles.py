"""Reads a project's own connection settings as `pipelines.toml` would hold them, without their secrets."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from pipelines.config.registry import DEFAULT_TYPE, engine_spec
from pipelines.config.variables import variable_that_sets
from pipelines.core.errors import UsageError
from pipelines.core.settings import EngineSettings, UnknownType, secrets_within

Table = dict[str, Any]

_PRODUCTION_TARGETS = ("prod", "production", "prd")
_SCHEMA_KEYS = ("schema", "dataset", "workspace")
_SECRET_KEY = re.compile("pass|secret|token$|api_key|keyfile_json")
# What the `config` of a profiles.yml may hold and not change what dbt builds.
_HARMLESS_FLAG = re.compile(
    "send_anon|use_colors|log_|debug|print|quiet|partial_parse|.*_parser|.*cache|write_json"
)
_ENV_VAR = re.compile(
    r"""\{\{-?\s*env_var\(\s*['"](?P<name>\w+)['"]\s*
    (?:,\s*(?:default\s*=\s*)?(?:['"](?P<text>[^'"]*)['"]|(?P<number>\d+))\s*)?\)
    (?:\s*\|\s*\w+)*\s*-?\}\}""",
    re.VERBOSE,
)


@dataclass
class Profile:
    """What a project's own connection settings say, and the notes to show its owner."""

    production: Table | None = None  # an `[env.prod.engines.x]` table
    target: str | None = None  # dbt's name for it
    local_file: Path | None = None  # the database file that the project develops on
    local: Table = field(default_factory=dict)  # that database's other keys
    schema: Any = None
    types: frozenset[str] = frozenset()  # of all its targets
    notes: list[str] = field(default_factory=list)


def read_yaml(file: Path) -> Table:
    try:
        content = yaml.safe_load(file.read_bytes()) or {}
    except yaml.YAMLError as error:
        # The parser's own message quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        raise UsageError(
            f"{file}{f':{mark.line + 1}' if mark else ''}: not valid YAML. Correct it."
        ) from None
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{file} must hold keys and values. Correct it.")
    return content


def dataform_profile(folder: Path) -> Profile:
    file = folder / "workflow_settings.yaml"
    settings = read_yaml(file if file.is_file() else folder / "dataform.json")
    if (warehouse := settings.get("warehouse", "bigquery")) != "bigquery":
        return Profile(notes=[f"it is written for {warehouse}, and SQLX is run as BigQuery SQL."])
    project = settings.get("defaultProject") or settings.get("defaultDatabase")
    table = {"type": "bigquery", "project": project or {"env": "BIGQUERY_PROJECT"}}
    if location := settings.get("defaultLocation"):
        table["location"] = location
    return Profile(production=table)


def dbt_profile(folder: Path, root: Path) -> Profile:
    name = str(read_yaml(folder / "dbt_project.yml").get("profile"))
    name = os.environ.get(variable_that_sets("PROFILE") or "", name)
    places = (os.environ.get(variable_that_sets("PROFILES_DIR") or ""), folder, root, Path.home() / ".dbt")
    files = (Path(place, "profiles.yml") for place in places if place)
    file = next((file for file in files if file.is_file() and read_yaml(file).get(name)), None)
    content = read_yaml(file) if file else {}
    found = content.get(name)
    outputs = found.get("outputs") if isinstance(found, dict) else None
    outputs = {k: v for k, v in outputs.items() if isinstance(v, dict)} if isinstance(outputs, dict) else {}
    if not (found and outputs):
        return Profile(notes=["no dbt profile was found. For production, add an [env.prod] engine."])
    if flags := [str(flag) for flag in content.get("config") or () if not _HARMLESS_FLAG.match(str(flag))]:
        raise UsageError(
            f"{file}: its `config` sets {', '.join(flags)}, and only `init` reads this file. "
            "Move that to `flags` in dbt_project.yml."
        )

    profile = Profile(types=frozenset(str(output.get("type")) for output in outputs.values()))
    chosen = _value(found.get("target"), "DBT_TARGET", [])
    chosen = chosen.get("default") if isinstance(chosen, dict) else chosen
    default = chosen if chosen in outputs else next(iter(outputs))
    if is_local := outputs[default].get("type") == DEFAULT_TYPE:
        profile.local = _engine_table(outputs[default], name, folder, profile.notes)
        if isinstance(profile.local.get("path"), Path):
            profile.local_file = profile.local.pop("path").resolve()

    target = next((target for target in outputs if str(target).lower() in _PRODUCTION_TARGETS), None)
    if target is None and (
        remote := [t for t in (default, *outputs) if outputs[t].get("type") != DEFAULT_TYPE]
    ):
        target = remote[0]
        profile.notes.append(f"its profile has no prod target, so [env.prod] is from '{target}'. Check it.")
    if others := [str(each) for each in outputs if each != target and not (is_local and each == default)]:
        profile.notes.append(f"these targets were left out: {', '.join(others)}. Each can be an [env.NAME].")
    output = outputs[target or default]
    profile.schema = _value(
        next(filter(None, map(output.get, _SCHEMA_KEYS)), None), "DBT_SCHEMA", profile.notes
    )
    if target:
        output = {**output, "type": str(output.get("type")).lower()}
        try:
            engine_spec(output["type"]).settings.with_defaults(name, {"type": output["type"]})
        except UnknownType as error:
            profile.notes.append(f"`--env prod` will fail, as nothing here serves {output['type']}. {error}")
        profile.production, profile.target = _engine_table(output, name, folder, profile.notes), target
        if output["type"] == DEFAULT_TYPE:  # one in memory must not become the local file
            profile.production.setdefault("path", root / ".pipelines" / "production.duckdb")
    return profile


def _engine_table(output: Table, profile: str, folder: Path, notes: list[str]) -> Table:
    settings = engine_spec(output["type"]).settings
    fields = settings.model_fields
    try:
        output = settings.from_dbt_target(output)
        given = {settings.aliases.get(k, k): v for k, v in output.items() if k not in _SCHEMA_KEYS}
        if unsupported := [key for key in settings.unsupported_dbt_keys if given.get(key)]:
            raise ValueError(f"'{unsupported[0]}'")
    except ValueError as error:
        raise UsageError(
            f"{folder}: its dbt profile sets {error}. A {output['type']} engine does not support that, "
            "so models could differ from dbt's. If none needs it, remove it from the profile."
        ) from None
    known = given if settings.model_config.get("extra") == "allow" else fields
    if unknown := [str(key) for key, value in given.items() if value and key not in known]:
        notes.append(f"these keys of its profile were left out: {', '.join(unknown)}.")
    table = {"type": output["type"]}
    for key, value in settings.with_paths(given, lambda _, path: _path(path, folder)).items():
        if key in fields and value is not None:
            variable = f"{profile}_{key}"
            is_secret = not isinstance(value, list) and _SECRET_KEY.search(key)
            secret = bool(is_secret) or "Secret" in str(fields[key].annotation)
            table[key] = _value(value, variable, notes, secret=secret)
        elif key in known and value is not None:
            table[key] = _unknown_value(settings, key, value, f"{profile}_{key}", notes)
    return table


def _unknown_value(
    settings: type[EngineSettings],
    key: str,
    value: Any,
    variable: str,
    notes: list[str],
    within: bool = False,
) -> Any:
    """The value of a key that only the adapter knows. `within` says that it is a part of a secret."""
    within = within or settings.is_secret(key, value)
    if isinstance(value, dict):
        items = ((str(name), item) for name, item in value.items() if item is not None)
        return {n: _unknown_value(settings, n, item, f"{variable}_{n}", notes, within) for n, item in items}
    if isinstance(value, list):
        numbered = enumerate(value, 1)
        return [_unknown_value(settings, key, item, f"{variable}_{n}", notes, within) for n, item in numbered]
    return _value(value, variable, notes, secret=within or any(secrets_within(value)))


def _path(text: str, folder: Path) -> Any:
    """dbt is run in the project's folder, so that is where a relative path begins."""
    if (match := _ENV_VAR.fullmatch(text.strip())) and match["text"] and ":" not in match["text"]:
        return {"env": match["name"], "default": _path(match["text"], folder)}
    if not text or re.search(r"\{[{%]", text) or text[0] == "~":
        return text
    return Path(os.path.normpath(folder / text.replace("\\", "/")))


def _value(value: Any, variable: str, notes: list[str], *, secret: bool = False) -> Any:
    """A secret, and any Jinja but a lone `env_var()`, becomes a reference to `variable`."""
    if isinstance(value, dict) and not secret:
        return {
            key: _value(item, f"{variable}_{key}", notes, secret=_is_secret(value, key))
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list) and not secret:
        return [_value(item, f"{variable}_{place}", notes) for place, item in enumerate(value, 1)]
    if isinstance(value, str) and (match := _ENV_VAR.fullmatch(value.strip())):
        default = match["number"] or match["text"]
        return {"env": match["name"], **({} if secret or default is None else {"default": default})}
    if secret or (isinstance(value, str) and re.search(r"\{[{%]", value)):
        variable = re.sub(r"\W", "_", variable, flags=re.ASCII).upper()
        if (note := f"set the variable {variable} to what its profile has there.") not in notes:
            notes.append(note)
        return {"env": variable}
    return value


def _is_secret(table: Table, key: str) -> bool:
    names_one = key == "secret" and "path" in table  # of an attached database
    return not (names_one or isinstance(table[key], dict | list)) and any(secrets_within(table[key], key))
