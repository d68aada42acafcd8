"""Servers on loopback that a test may stop, wipe and cut off, because it started them."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, suppress
from glob import glob
from pathlib import Path
from random import SystemRandom

import psycopg
import redis
from kombu import Connection
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..support import servers
from ..support.ledger import until

HOST = "127.0.0.1"
_given = set()


def free_port():
    """Below the range of outgoing connections, one of which could take it while its server restarts."""
    while True:
        port = SystemRandom().randrange(16000, 32000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            if port not in _given:
                _given.add(port)
                return port


def program(name):
    # Debian keeps these servers off the PATH, or puts a wrapper there that acts on the system's own instance.
    folders = [
        *sorted(glob("/usr/lib/postgresql/*/bin"))[-1:],
        "/usr/lib/rabbitmq/bin",
        os.environ["PATH"],
        "/usr/sbin",
    ]
    return shutil.which(name, path=os.pathsep.join(folders)) or servers.missing(f"{name} is not installed")


class Server:
    """Runs inside a `with` block, and keeps its files through `kill` and `start`."""

    refuses_root = False
    fatal = signal.SIGKILL
    env = {}

    def __enter__(self):
        self.port, self.process, self.user = free_port(), None, {}
        with ExitStack() as self.stack:
            self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="idem-server-")))
            if self.refuses_root and os.getuid() == 0:
                owner = pwd.getpwnam("postgres")
                os.chown(self.folder, owner.pw_uid, owner.pw_gid)
                self.user = {"user": owner.pw_uid, "group": owner.pw_gid}
            self.command = self.prepare()
            self.stack.callback(self.kill)
            self.start()
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *error):
        self.stack.close()

    def spawn(self, *command):
        with open(self.folder / "log", "ab") as log:
            options = {"cwd": self.folder, "env": {**os.environ, **self.env}, "stdout": log, "stderr": log}
            return subprocess.Popen(list(map(str, command)), start_new_session=True, **options, **self.user)

    def start(self):
        def ready():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
            with suppress(Exception):
                return self.answers()

        self.process = self.spawn(*self.command)
        until(ready, 120, f"for {self.command[0]}")

    def kill(self):
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, self.fatal)
            self.process.wait()


class Redis(Server):
    """Takes lines of redis.conf, in which {port} and {folder} are filled in."""

    DURABLE = ("appendonly yes", "appendfsync always")

    def __init__(self, *lines, sentinel=False):
        self.lines, self.flags = lines, ["--sentinel"] * sentinel

    def prepare(self):
        lines = [f"bind {HOST}", "port {port}", *['save ""'] * (not self.flags), *self.lines]
        (self.folder / "redis.conf").write_text("\n".join(lines).format(port=self.port, folder=self.folder))
        self.url = f"redis://{HOST}:{self.port}/0"
        self.client = self.stack.enter_context(redis.Redis(HOST, self.port, retry=Retry(NoBackoff(), 0)))
        return [program("redis-server"), self.folder / "redis.conf", *self.flags]

    def answers(self):
        with suppress(redis.AuthenticationError):
            self.client.ping()
        return True

    def wipe(self, queues):
        self.client.flushall()


class Postgres(Server):
    refuses_root = True
    fatal = signal.SIGQUIT  # No checkpoint, so the next start recovers as after a crash.

    def prepare(self):
        initdb = self.spawn(program("initdb"), "-Ddata", "-Upostgres", "-Atrust", "-EUTF8", "--no-locale", "--no-sync")
        assert initdb.wait() == 0, (self.folder / "log").read_text()
        return [program("postgres"), "-Ddata", f"-h{HOST}", f"-p{self.port}", "-k", ""]

    def connect(self):
        return psycopg.connect(host=HOST, port=self.port, user="postgres", autocommit=True)

    def answers(self):
        self.connect().close()
        return True


class PgBouncer(Postgres):
    """In transaction mode, with fewer server connections than clients, so that they really are shared."""

    fatal = signal.SIGKILL

    def __init__(self, postgres):
        self.behind = postgres.port

    def prepare(self):
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self.behind} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        return [program("pgbouncer"), "pgbouncer.ini"]


class RabbitMQ(Server):
    def prepare(self):
        folder, mapper = self.folder, free_port()
        self.url = f"amqp://guest:guest@{HOST}:{self.port}//"
        (folder / "rabbitmq.conf").write_text(f"listeners.tcp.1 = {HOST}:{self.port}\n")
        paths = {"CONFIG_FILE": "rabbitmq.conf", "CONF_ENV_FILE": "env", "ENABLED_PLUGINS_FILE": "plugins"}
        paths.update(MNESIA_BASE="data", LOG_BASE="logs", ADVANCED_CONFIG_FILE="advanced.config")
        self.env = {
            **{f"RABBITMQ_{name}": str(folder / path) for name, path in paths.items()},
            "HOME": str(folder),
            "ERL_EPMD_PORT": str(mapper),
            "RABBITMQ_NODENAME": f"idem{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }
        # Left to itself, Erlang starts a port mapper that outlives the node.
        epmd = self.spawn(program("epmd"), "-address", HOST, "-port", mapper)
        self.stack.callback(epmd.wait)
        self.stack.callback(epmd.kill)
        return [program("rabbitmq-server")]

    def answers(self):
        with Connection(self.url) as connection:
            return connection.connect()

    def wipe(self, queues):
        for queue in queues:
            with Connection(self.url) as connection, suppress(*connection.channel_errors):
                connection.default_channel.queue_purge(queue)


class Proxy:
    """The network in front of a server."""

    def __init__(self, server):
        self.behind, self.port = server.port, free_port()
        self._listener = socket.create_server((HOST, self.port))
        self._sockets, self._doomed = set(), set()
        self._refusing = False
        self._flowing = threading.Event()
        self._flowing.set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.cut()
        self._flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self):
        """Break every connection, with whatever reply is on its way, and each new one."""
        self._refusing = True
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def stall(self):
        """Pass nothing on, and report no error."""
        self._flowing.clear()

    def mend(self, silent_for_ever=False):
        """What was held up arrives late, unless the connections made so far are to stay silent."""
        if silent_for_ever:
            self._doomed.update(self._sockets)
        self._refusing = False
        self._flowing.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection((HOST, self.behind)) as server:
            self._sockets.update((client, server))
            if not self._refusing:
                back = threading.Thread(target=self._pump, args=(server, client), daemon=True)
                back.start()
                self._pump(client, server)
                back.join()
            self._sockets.difference_update((client, server))

    def _pump(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self._flowing.wait()
                if source not in self._doomed:
                    sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
