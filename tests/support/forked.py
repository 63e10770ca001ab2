"""Runs commands and functions in real processes, forked from one that has done the slow imports.

Such a process cannot show a fault in the order of imports, in a variable that is read on import, or in
Python's own exit. A test of those starts a new interpreter.
"""

import functools
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

_PROCESSES = multiprocessing.get_context("forkserver")
_FIRST_VARIABLES = dict(os.environ)  # before any test has changed them


@functools.cache
def _start_server():
    """Python allows one fork server in a process, so all tests share this one."""
    _PROCESSES.set_forkserver_preload(["tests.support.preloaded"])
    variables = {**_FIRST_VARIABLES, "PYTHONPATH": str(Path(__file__).parents[2])}
    with mock.patch.dict(os.environ, variables, clear=True):
        multiprocessing.forkserver.ensure_running()


def _call(variables, function, arguments):
    assert "tests.support.preloaded" in sys.modules, "The fork server hid an ImportError in that module."
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None  # TMPDIR and TZ are read again
    time.tzset()
    function(*arguments)


@contextmanager
def started(function, *arguments, **variables):
    """A `multiprocessing.Process` with this one's variables, which is killed as the block ends."""
    _start_server()
    process = _PROCESSES.Process(target=_call, args=(os.environ | variables, function, arguments))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _command(folder, arguments, stdout, stderr):
    os.chdir(folder)
    for stream, file in ((1, stdout), (2, stderr)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv = ["pipelines", *map(os.fspath, arguments)]
    from pipelines.cli import main

    main()


def run_forked(folder, *arguments, **variables):
    """Runs the `pipelines` command, and returns a CompletedProcess with its text."""
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        with started(_command, folder, arguments, stdout.name, stderr.name, **variables) as process:
            process.join(600)
        return subprocess.CompletedProcess(arguments, process.exitcode, stdout.read(), stderr.read())
