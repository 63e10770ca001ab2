import itertools
import signal
import socket
import socketserver
import threading
from contextlib import suppress

import pytest

from tests.support.forked import started
from tests.support.servers import postgres
from tests.tools.transfer import victim
from tests.tools.transfer.mirror import KEY


@pytest.mark.parametrize("whole", [False, True], ids=["merge", "replace"])
@pytest.mark.parametrize(
    ("destination", "transactions"), [("duckdb", True), ("postgres", True), ("duckdb", False)]
)
def test_sigkill_at_each_step_loses_nothing(mirror, destination, transactions, whole):
    m = mirror("postgres", destination, hold=False, key=["id"], cursor="ts")
    m.fill(50)
    m.sync()
    for boundary in itertools.count():
        before = m.copy()
        m.source(
            "DROP TABLE IF EXISTS s.before; CREATE TABLE s.before AS TABLE s.t; "
            "INSERT INTO s.t VALUES (51, '2030-01-01', 'new'); DELETE FROM s.t WHERE id = 1; "
            "UPDATE s.t SET note = 'second' WHERE id = 2" + "; ALTER TABLE s.t ADD n integer" * whole
        )
        with started(victim.sync, m.project.root, boundary, transactions) as process:
            process.join(120)
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        if transactions:
            assert m.copy() in (before, m.original())
        # The source goes back, so only the destination can tell that anything happened.
        m.source("DROP TABLE s.t; ALTER TABLE s.before RENAME TO t")
        with m.project.workspace.engine("dst").hold():
            m.sync()
    assert boundary >= 8
    assert m.copy() == m.original()


def test_opposite_transfers_between_two_files_do_not_deadlock(mirror):
    m = mirror(hold=False)
    for engine in m.engines.values():
        engine["lock_timeout"] = 20
    m.configure(key=["id"], more='[transfers."src/landing/back"]\nfrom = "dst/main/back"\n')
    m.fill(10)
    m.destination("CREATE TABLE back AS SELECT 1 AS id")
    with (
        started(victim.build_often, m.project.root, KEY, 5) as one,
        started(victim.build_often, m.project.root, "src/landing/back", 5) as other,
    ):
        one.join(120)
        other.join(120)
    assert (one.exitcode, other.exitcode) == (0, 0)


class FailingNetwork(socketserver.ThreadingTCPServer):
    """Passes connections on to the test cluster, and cuts each once it has carried `limit` bytes one way."""

    daemon_threads = True
    limit = float("inf")

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", postgres.cluster().port)) as server:
            back = threading.Thread(target=self.carry, args=(server, client), daemon=True)
            back.start()
            self.carry(client, server)
            back.join()

    def carry(self, sender, receiver):
        carried = 0
        with suppress(OSError):
            while (data := sender.recv(16384)) and (carried := carried + len(data)) < self.limit:
                receiver.sendall(data)
        for end in (sender, receiver):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("end", ["src", "dst"])
def test_a_connection_lost_mid_transfer_is_a_clear_error_and_loses_nothing(mirror, end):
    m = mirror(*(("postgres", "duckdb") if end == "src" else ("duckdb", "postgres")))
    with FailingNetwork(("127.0.0.1", 0), None) as network:
        threading.Thread(target=network.serve_forever, args=[0.02], daemon=True).start()
        try:
            m.engines[end]["port"] = network.server_address[1]
            m.configure(key=["id"])
            m.fill(3)
            m.sync()
            m.source(
                "INSERT INTO s.t SELECT n, NULL, repeat('x', 500) FROM generate_series(4, 2000) AS g (n)"
            )
            network.limit = 400_000
            problem = m.refusal()
            assert f"Lost the connection to engine '{end}'" in problem
            assert postgres.PASSWORD not in problem
            network.limit = float("inf")
            assert m.sync() >= 1997
        finally:
            network.shutdown()
