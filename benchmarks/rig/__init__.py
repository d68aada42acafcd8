"""Starts one system's workers and its sender, and gives the sender workloads."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import django
import psutil
import redis
from django.db.utils import ConnectionHandler

from tests.chaos.services import HOST, Redis, Server
from tests.support import servers

ROOT = Path(__file__).parent.parent.parent
QUEUES = ("celery", "critical", "low")


@contextmanager
def own_database(server, name):
    import pymysql
    from django.conf import settings

    pymysql.install_as_MySQLdb()
    if not settings.configured:
        settings.configure()
        django.setup()
    connection = ConnectionHandler({"default": servers.database(server)})["default"]
    connection.cursor().execute(f"CREATE DATABASE {name}")
    try:
        yield {**servers.database(server), "NAME": name, "CONN_MAX_AGE": None}
    finally:
        connection.cursor().execute(f"DROP DATABASE {name}" + " WITH (FORCE)" * (server == "postgres"))
        connection.close()


class Delay(Server):
    """Adds milliseconds to each round trip to a server."""

    def __init__(self, host, port, milliseconds):
        self.arguments = host, port, milliseconds

    def prepare(self):
        (self.folder / "trips").write_bytes(bytes(8))
        return [sys.executable, Path(__file__).with_name("delay.py"), self.port, *self.arguments, "trips"]

    def answers(self):
        socket.create_connection((HOST, self.port)).close()
        return True

    @property
    def trips(self):
        return int.from_bytes((self.folder / "trips").read_bytes(), sys.byteorder)


class Rig(ExitStack):
    """One system on one store, with servers' data of its own. The systems are in systems.py.

    With a `delay`, the workers are that many milliseconds from the store and from a Redis broker.
    """

    def __init__(self, system, store, broker="redis", pool="prefork", slots=2, workers=1, database=None, delay=0):
        super().__init__()
        self._delay, self.delays = delay, {}
        self.system, self.store = system, store
        self.setup = {"system": system, "store": store, "broker": broker, "pool": pool, "slots": slots}
        self._workers, self._database = workers, database or (store if store != "redis" else None)
        self.processes = []

    def __enter__(self):
        super().__enter__()
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self):
        self.folder = Path(tempfile.mkdtemp(prefix="idem_bench_"))
        self.callback(shutil.rmtree, self.folder)
        with open(self.folder / "effects", "wb") as effects:
            effects.truncate(2**26)
        # Without persistence, which is Redis at its fastest for every system alike.
        server = self.enter_context(Redis())
        self.setup.update(redis=server.url.removesuffix("/0"), folder=str(self.folder), database=None)
        self.setup["rabbitmq"] = servers.URLS["rabbitmq"]
        if self._database:
            self.setup["database"] = self.enter_context(own_database(self._database, self.folder.name))
        self.callback(self._stop)
        self.sender = self._python("-m", "benchmarks.rig.sender", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.ask("prepare")
        if self.system == "dramatiq":
            commands = [["-m", "dramatiq", "benchmarks.rig.systems", "-p", "2", "-t", "1"]]
        elif self.system == "dbos":
            commands = [["-m", "benchmarks.rig.systems"]] * 2
        else:
            worker = ["-m", "celery", "-A", "benchmarks.rig.systems", "worker", "--without-mingle", "--without-gossip"]
            worker += ["-P", self.setup["pool"], "-c", str(self.setup["slots"])]
            commands = [[*worker, "-n", f"w{number}@{self.folder.name}"] for number in range(self._workers)]
        far = self._far_from(server) if self._delay else {}
        self.workers = [self._python(*command, setup=far, stdout=subprocess.DEVNULL) for command in commands]
        if self.workers:
            self.ask("single", 20 if self._delay else 200)

    def _far_from(self, redis):
        database = self.setup["database"]
        store = (database["HOST"], database["PORT"]) if database else (HOST, redis.port)
        for name, address in {"broker": (HOST, redis.port), "store": store}.items():
            self.delays[name] = self.enter_context(Delay(*address, self._delay))
        broker, store = (delay.port for delay in self.delays.values())
        far = (
            {"database": {**database, "HOST": HOST, "PORT": store}}
            if database
            else {"redis": f"redis://{HOST}:{store}"}
        )
        return {**far, "redis_broker": f"redis://{HOST}:{broker}"}

    def _python(self, *args, setup=(), **options):
        setup = json.dumps({**self.setup, **dict(setup)})
        env = {**os.environ, "BENCH": setup, "C_FORCE_ROOT": "1", "dramatiq_queue_prefetch": "64"}
        if self._database:
            env["DJANGO_SETTINGS_MODULE"] = "benchmarks.rig.settings"
        with open(self.folder / "log", "ab") as log:
            process = subprocess.Popen(
                [sys.executable, *args], cwd=ROOT, env=env, stderr=log, start_new_session=True, text=True, **options
            )
        self.processes.append(process)
        return process

    def _stop(self):
        self.signal(signal.SIGKILL, self.processes[1:])
        self.signal(signal.SIGCONT)
        self.sender.stdin.close()
        for process in self.processes:
            process.wait()

    def signal(self, number, processes=None):
        for process in self.processes if processes is None else processes:
            if process.poll() is None:
                os.killpg(process.pid, number)

    def ask(self, workload, *args):
        """Have the sender run one of the functions in sender.py, and return its answer."""
        print(json.dumps([workload, *args]), file=self.sender.stdin, flush=True)
        if not (answer := self.sender.stdout.readline()):
            raise RuntimeError(f"{self.system} failed at {workload}:\n{(self.folder / 'log').read_text()[-4000:]}")
        return json.loads(answer)

    def redis(self, section):
        return redis.Redis.from_url(self.setup["redis"]).info(section)

    def family(self, process):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]

    def store_seconds(self):
        """The CPU time that the store's server has used for this rig."""
        if self.store == "redis":
            cpu = self.redis("cpu")
            return cpu["used_cpu_sys"] + cpu["used_cpu_user"]
        backends = [p for p in psutil.process_iter(["name", "cmdline"]) if p.info["name"] == "postgres"]
        return sum(sum(p.cpu_times()[:2]) for p in backends if self.folder.name in " ".join(p.info["cmdline"]))
