"""Feeders write sample data to a stream, so that a project can run with no producer."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from types import ModuleType

from pipelines.core.errors import EngineError, UsageError
from pipelines.core.graph import Step, split_key
from pipelines.core.naming import Names
from pipelines.sql.guard import Guard, Refused
from pipelines.workspace import Workspace

_RETRY_SECONDS = 10


def feeder_of(workspace: Workspace, key: str) -> ModuleType | None:
    module = workspace.config.streams[key].feeder
    try:
        return import_module(module) if module else None
    except ModuleNotFoundError as error:
        raise UsageError(f'{workspace.config.file}: streams."{key}".feeder: {error}. Install it.') from None


def prime_streams(workspace: Workspace, names: Names, steps: Collection[Step]) -> None:
    """Has feeders create the missing streams that `steps` read."""
    fed = {key for key, stream in workspace.config.streams.items() if stream.feeder}
    for key in fed and fed.intersection(step.id for step in workspace.graph.with_needs(steps)):
        engine, table = workspace.engine(workspace.graph.nodes[key].engine), names.relation(key)
        if not engine.kind(table) and (feeder := feeder_of(workspace, key)):
            _check_may_feed(workspace, key)
            feeder.prime(engine, table)


def _check_may_feed(workspace: Workspace, key: str) -> None:
    """A stream on a server is production's source too."""
    engine, names = workspace.engine(split_key(key)[0]), Names(workspace.config, workspace.graph)
    if engine.capabilities.shared and not workspace.config.production:
        Guard(engine, names).check_relation(
            names.relation(key), f"feeder = {workspace.config.streams[key].feeder}"
        )


def run_feeder(config_file: Path, env: str | None, key: str) -> None:
    """The body of a child process that feeds one stream until it is terminated, or its parent dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    workspace = Workspace.load(config_file, env)
    engine = workspace.engine(split_key(key)[0])
    table = Names(workspace.config, workspace.graph).relation(key)
    try:
        _check_may_feed(workspace, key)
    except Refused as error:
        print(f"{key} is not fed. {error}", file=sys.stderr)
        return
    while feeder := feeder_of(workspace, key):
        try:
            if not engine.kind(table):
                feeder.prime(engine, table)
            feeder.feed(engine, table)
            return
        except EngineError as error:
            print(f"{key}: its feeder will try again after: {error}", file=sys.stderr)
            time.sleep(_RETRY_SECONDS)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
