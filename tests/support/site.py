"""One test's deployment: a Celery app on a store and a broker of its own, and the processes that it starts."""

import json
import os
import pickle
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import redis
from celery import Celery
from django.conf import settings

from celery_idem.runtime.engine import Engine

from . import ledger, servers

ROOT = Path(__file__).parents[2]
QUEUES = "celery,critical,low"


class Process(subprocess.Popen):
    def __init__(self, command, env, log):
        self.log = log
        with open(log, "wb") as output:
            super().__init__(command, cwd=ROOT, env=env, stdout=output, stderr=output, start_new_session=True)

    def output(self):
        return self.log.read_text(errors="replace")

    def signal_all(self, number):
        """Signal the process and its children."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill(self):
        if self.returncode is None:
            self.signal_all(signal.SIGKILL)
            self.wait()


class Site:
    """`store` is redis, postgres, mariadb, sqlite or memory. `alias` is its database, or the outbox's."""

    def __init__(self, store, alias, folder):
        self.store, self.alias, self.folder = store, alias, folder
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.processes = []
        self.app = None
        self.conf = {
            "idem": {
                "store": "django" if store == alias else servers.URLS["redis"],
                "database": alias,
                "prefix": self.name,
                "lease": 2,
            },
            "imports": ["tests.support.tasks"],
            "broker_url": servers.URLS["redis"],
            "broker_transport_options": {"global_keyprefix": f"{self.name}:"},
            "broker_connection_retry_on_startup": True,
        }
        if not servers.is_up("redis"):
            self.conf["broker_url"] = f"sqla+sqlite:///{folder}/broker.sqlite3"
            # Celery's blocking loop is slow to acknowledge once its prefetch is full.
            self.conf.update(broker_transport_options={}, worker_prefetch_multiplier=0)
        self.configure()

    def configure(self, idem=None, **celery):
        """Change settings, for this process and for those started afterwards."""
        self.conf = {**self.conf, **celery, "idem": {**self.conf["idem"], **(idem or {})}}
        self._close_app()
        self.app = Celery("tests", fixups=[])
        self.app.conf.update(self.conf)
        self.app.set_default()

    @property
    def engine(self):
        return Engine.of(self.app)

    def start(self, *args, env=None, prefix=()):
        """Start Python with these arguments. `tests.support.worker_app` has this site's app."""
        number = len(self.processes)
        conf = self.folder / f"conf-{number}"
        conf.write_bytes(pickle.dumps(self.conf))
        # Only the site's own database, as the default too: the sweeper reads every outbox.
        own = settings.DATABASES[self.alias]
        env = {
            **os.environ,
            "IDEM_TEST_CONF": str(conf),
            "IDEM_TEST_DATABASES": json.dumps({"default": own, self.alias: own}),
            "CELERY_SKIP_CHECKS": "1",
            "C_FORCE_ROOT": "1",
            **(env or {}),
        }
        self.processes.append(Process([*prefix, sys.executable, *args], env, self.folder / f"log-{number}"))
        return self.processes[-1]

    def python(self, code, **options):
        return self.start("-c", f"from tests.support.worker_app import app\n{code}", **options)

    def worker(self, *args, pool="prefork", concurrency=2, queues=QUEUES, wait=True, **options):
        worker = self.start(
            *(
                "-m",
                "celery",
                "-A",
                "tests.support.worker_app",
                "worker",
                f"--hostname=w{len(self.processes)}@{self.name}",
            ),
            *(f"--pool={pool}", f"--concurrency={concurrency}", f"--queues={queues}"),
            *("--without-mingle", "--without-gossip", *args),
            **options,
        )
        if wait or self.conf["broker_url"].startswith("sqla"):  # Two workers would race to create its tables.
            self.await_ready(worker)
        return worker

    def await_ready(self, worker):
        ledger.until(lambda: (self.folder / f"ready-{worker.pid}").exists() or worker.poll() is not None, 60)
        assert worker.poll() is None, worker.output()

    def messages(self):
        """How many messages the site's one worker has: (waiting for a child, in a child). None if it is silent."""
        inspect = self.app.control.inspect(limit=1)
        replies = inspect.reserved(), inspect.active()
        return tuple(len(*reply.values()) for reply in replies) if all(replies) else None

    def _close_app(self):
        if self.app and (engine := vars(self.app).get("idem_engine")):
            engine.stop()
        if self.app:
            self.app.close()

    def close(self):
        for process in self.processes:
            process.kill()
            print(f"--- {process.log.name}\n{process.output()[-6000:]}")
        self._close_app()
        if servers.is_up("redis"):
            with redis.Redis.from_url(servers.URLS["redis"]) as client:
                if keys := list(client.scan_iter(f"*{self.name}*", 5000)):
                    client.unlink(*keys)
