"""Runs commands in real processes that are forked from one which has imported the slow libraries."""

import multiprocessing
import os
import sys
import tempfile

_PRELOADED = ["dagster", "dagster_dbt", "dbt.task.build", "dbt.cli.main", "alembic.config", "sqlglot"]


def _main(folder, variables, arguments, output):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.argv = ["pipelines", *arguments]
    from pipelines.cli import main

    main()


def run_forked(folder, *arguments, **variables):
    """The command's exit status, and all that it printed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.NamedTemporaryFile("r") as output:
        process = context.Process(target=_main, args=(folder, os.environ | variables, arguments, output.name))
        process.start()
        process.join(600)
        process.kill()
        return process.exitcode, output.read()
