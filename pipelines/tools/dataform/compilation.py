"""A project's compiled graph, cached by the content of all that went into it."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipelines.core.config import Config
from pipelines.core.errors import UsageError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.secrets import has_secret
from pipelines.files import source_files, write_atomically
from pipelines.tools.dataform.settings import LEGACY_SETTINGS, WORKFLOW_SETTINGS, folders_on_engine

_SETTINGS = (WORKFLOW_SETTINGS, LEGACY_SETTINGS)
_MANIFESTS = (*_SETTINGS, "package.json", "package-lock.json")
_CODE_FOLDERS = ("definitions", "includes")
_COMPILER = ("compile.js", "modules.js", "unit_tests.js", "compiler.py")


class Compilation:
    """One compilation of a project. Node runs only if the cache has no graph for these files."""

    def __init__(self, config: Config, name: str) -> None:
        self._project = project = config.projects[name]
        self._settings_on_engine = [
            str(folder / file) for folder in folders_on_engine(config, project.engine) for file in _SETTINGS
        ]
        connection = config.engines[project.engine]
        translated = connection.capabilities.dialect != "bigquery"
        variables = {key: _as_text(value) for key, value in project.vars.items()}
        overrides = {
            "vars": variables,
            "defaultDatabase": None if translated else connection.default_database,
        }
        cache = config.cache_dir / "dataform" / f"{name}.{fingerprint(config.env)}.json"
        try:
            files = self._files()
            self._stamp = self._stamp_of(files)
            digest = fingerprint(self._digest(files), overrides, project.core_version)
        except OSError as error:
            raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None

        entry: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            entry = json.loads(cache.read_bytes())
        if entry.get("digest") != digest or not self._is_fresh(entry):
            from pipelines.tools.dataform.compiler import compile_project

            entry = {**compile_project(name, project, list(files), overrides), "digest": digest}
            # The project's JavaScript may have put a secret var into the graph in any form.
            if self._files_unchanged() and not has_secret(variables.values()):
                with suppress(OSError):  # a read-only image compiles each time
                    write_atomically(cache, json.dumps(entry).encode())
        self._entry = entry
        self.graph: dict[str, Any] = entry["graph"]
        self.tests: dict[str, Any] = entry["tests"]  # by name: its table's canonicalTarget and preOps

    def is_current(self) -> bool:
        return self._files_unchanged() and self._is_fresh(self._entry)

    def _files(self) -> dict[str, str]:
        """The full path of each file that is passed to the compiler, by its path within the project."""
        folder = self._project.path
        paths = [str(folder / name) for name in _MANIFESTS if (folder / name).is_file()]
        for name in _CODE_FOLDERS:
            if (folder / name).is_dir():
                paths += [entry.path for entry in source_files(folder / name)]
        start = len(os.path.join(folder, ""))
        return {path[start:].replace(os.sep, "/"): path for path in sorted(paths)}

    def _stamp_of(self, files: dict[str, str]) -> int:
        paths = [*files.values(), *filter(os.path.isfile, self._settings_on_engine)]
        stats = zip(paths, map(os.stat, paths), strict=True)
        return hash(tuple((path, stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size) for path, stat in stats))

    def _files_unchanged(self) -> bool:
        try:
            return self._stamp_of(self._files()) == self._stamp
        except OSError:
            return False

    def _digest(self, files: dict[str, str]) -> str:
        digest = hashlib.sha256()
        own = {name: str(Path(__file__).with_name(name)) for name in _COMPILER}
        for name, path in {**own, **files}.items():
            with open(path, "rb", buffering=0) as file:
                content = file.read()
            digest.update(b"%s\0%d\0%s" % (os.fsencode(name), len(content), content))
        return digest.hexdigest()

    def _is_fresh(self, entry: dict[str, Any]) -> bool:
        """Whether a cache entry has not expired, and the other files that it required are unchanged."""
        if entry["expires"] and time.time() >= entry["expires"]:
            return False
        try:
            return all(
                hashlib.sha256((self._project.path / file).read_bytes()).hexdigest() == digest
                for file, digest in entry["inputs"].items()
            )
        except OSError:
            return False


def _as_text(value: object) -> str:
    """Dataform's vars are all strings."""
    return json.dumps(value, default=str) if isinstance(value, bool | list | dict) else str(value)
