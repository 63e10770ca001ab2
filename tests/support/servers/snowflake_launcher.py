"""Serves fakesnow on the socket whose descriptor is the argument. It runs in fakesnow's environment."""

import socket
import sys

import uvicorn
from fakesnow.server import app, shared_fs

shared_fs.duck_conn.execute("SET GLOBAL autoinstall_known_extensions = false")
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
