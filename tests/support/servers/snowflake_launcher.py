"""Serves fakesnow on the socket whose descriptor is the argument. It runs in fakesnow's environment."""

import re
import socket
import sys

import uvicorn
from fakesnow.cursor import FakeSnowflakeCursor
from fakesnow.server import app, shared_fs
from snowflake.connector.errors import ProgrammingError

stock_execute = FakeSnowflakeCursor.execute


def from_the_source(values):
    return re.sub(r'"\w+"', r"DBT_INTERNAL_SOURCE.\g<0>", values[0])


def execute(self, command, *arguments, **options):
    # DuckDB has no temporary table in a schema, so dbt's are made as plain ones. dbt drops them itself.
    command = re.sub(r"(?i)(create\s+or\s+replace)\s+temporary\b", r"\1", command)
    if "DBT_INTERNAL_SOURCE" in command:  # fakesnow's MERGE cannot tell whose columns a bare VALUES names
        command = re.sub(r'\bvalues\s*\("[^)]*\)', from_the_source, command)
    bare = re.sub(r"(?s)/\*.*?\*/|--[^\n]*|[\s;]", "", command).lower()
    if bare in ("begin", "commit"):  # its MERGE also fails within a transaction
        command = "select 1"
    try:
        return stock_execute(self, command, *arguments, **options)
    except ProgrammingError:
        raise
    except Exception as error:
        # fakesnow would answer with a 500, which the client retries without end.
        raise ProgrammingError(msg=repr(error), errno=9999, sqlstate="99999") from None


FakeSnowflakeCursor.execute = execute
shared_fs.duck_conn.execute("SET GLOBAL autoinstall_known_extensions = false")
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
