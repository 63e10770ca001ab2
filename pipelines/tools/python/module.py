"""Imports the module that `definitions` names, afresh whenever its files have changed."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from dagster import Definitions

from pipelines.core.config import Config
from pipelines.core.errors import UsageError
from pipelines.core.secrets import redact

_lock = threading.RLock()  # the list of modules and the search path belong to the whole process
_imported: dict[str, ModuleType] = {}  # what the last import added, which the next one replaces
_importing: set[Path] = set()


class TeamModule:
    """The module's `defs`, and its `translator` if it has one."""

    def __init__(self, config: Config) -> None:
        assert config.definitions
        self._root = config.root
        self._where = f"{config.file}: definitions"
        with _lock:
            if config.file in _importing:
                raise UsageError(
                    f"{self._where}: {config.definitions} calls load_definitions, which imports it. "
                    "Have its `defs` hold only your own definitions."
                )
            _importing.add(config.file)
            try:
                module, self.defs = self._import(config.definitions)
            finally:
                _importing.discard(config.file)
            self._modules = dict(_imported)
        self.file = self.relative(module.__file__) or config.file.name
        self.translator: Any = getattr(module, "translator", None)
        self._stamp = self._take_stamp()

    def is_current(self) -> bool:
        return self._stamp == self._take_stamp()

    def relative(self, file: str | None) -> str | None:
        """The path from the folder of pipelines.toml, if `file` is one of the team's own."""
        path = Path(file or "/")
        # The folder may hold an environment, or this package's own checkout.
        others = [Path(__file__).parents[2], *map(Path, (sys.prefix, sys.base_prefix))]
        is_installed = any(path.is_relative_to(each) and self._root in each.parents for each in others)
        return (
            str(path.relative_to(self._root))
            if path.is_relative_to(self._root) and not is_installed
            else None
        )

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Lets the team's code import its other modules, and pickle its classes, as it runs."""
        with _lock:
            sys.modules.update(self._modules)
        known = set(sys.modules)
        try:
            with self._on_path():
                yield
        finally:  # what it imported only now is not followed for edits, so each run imports it again
            for name in _imported.keys() - known:
                sys.modules.pop(name, None)

    @contextmanager
    def _on_path(self) -> Iterator[None]:
        # Python takes bytecode for current if its source has the same size and second, as a quick edit does.
        before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        sys.path.insert(0, str(self._root))
        known = set(sys.modules)
        try:
            yield
        finally:
            sys.path.remove(str(self._root))
            sys.dont_write_bytecode = before
            added = {name: sys.modules[name] for name in sys.modules.keys() - known}
            _imported.update({name: each for name, each in added.items() if self.relative(_place(each))})

    def _import(self, name: str) -> tuple[ModuleType, Definitions]:
        for earlier in _imported:
            sys.modules.pop(earlier, None)
        _imported.clear()
        invalidate_caches()
        try:
            with self._on_path():
                module = import_module(name)
                defs = getattr(module, "defs", None)
                defs = defs() if callable(defs) else defs  # as `@dagster.definitions` makes it
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(self._problem(name, error)) from None
        if not isinstance(defs, Definitions):
            raise UsageError(
                f"{self._where}: {name} has no `defs` that is a Definitions. "
                "Add `defs = dagster.Definitions(...)` to it."
            )
        return module, defs

    def _problem(self, name: str, error: BaseException) -> str:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return (
                f"{self._where}: there is no module {name}. Name one that can be imported from {self._root}."
            )
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        places += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
        own = [f"{file}:{line}" for path, line in places if (file := self.relative(path))]
        cause = redact(f"{type(error).__name__}: {error}")
        return f"{own[-1] if own else self._where}: {name} cannot be imported. Fix this error: {cause}"

    def _take_stamp(self) -> list[tuple[int, int] | None]:
        files = {_place(module) or "" for module in self._modules.values()}
        return [_stamp_of(Path(file)) for file in sorted(files)]


def _place(module: ModuleType) -> str | None:
    """Its file, or for a package with no __init__.py, its folder."""
    fields = getattr(module, "__dict__", {})
    return fields.get("__file__") or next(iter(fields.get("__path__") or ()), None)


def _stamp_of(path: Path) -> tuple[int, int] | None:
    if not path.is_file():
        return None
    stat = path.stat()
    return stat.st_ctime_ns, stat.st_size
