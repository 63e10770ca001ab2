"""Serves fakesnow on the socket whose descriptor is the argument. It runs in fakesnow's environment."""

import socket
import sys

import uvicorn
from fakesnow import server

server.shared_fs.duck_conn.execute("SET GLOBAL autoinstall_known_extensions = false")
uvicorn.Server(uvicorn.Config(server.app, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
