# /// script
# requires-python = ">=3.10"
# dependencies = ["celery-idem[django,redis]", "babel", "rich", "SQLAlchemy"]
#
# [tool.uv.sources]
# celery-idem = { path = "..", editable = true }
# ///
"""Runs the shop on real workers: first as one big job, then as a flow, then a workflow and an import of products."""

import argparse
import atexit
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import django
import redis

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Deployment:
    """A scratch folder, a prefix on Redis if there is one, and workers. All of it is removed at exit."""

    def __init__(self, redis_url):
        self.workers = []
        self.redis_url, self.prefix = redis_url, f"shop-demo-{uuid4().hex}"
        self.folder = Path(tempfile.mkdtemp(prefix="shop-demo-"))
        atexit.register(self.remove)
        os.environ.update(
            DJANGO_SETTINGS_MODULE="config.settings",
            SHOP_DATA=str(self.folder),
            SHOP_REDIS=redis_url,
            SHOP_PREFIX=self.prefix,
            SHOP_DEBUG="0",
            TMPDIR=str(self.folder),
        )
        # Celery lets these override the settings, and they may point at a broker that is in real use.
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[name]

    def start_worker(self, queues, concurrency):
        command = [sys.executable, "-m", "celery", "-A", "config", "worker", "--include=shop.one_big_job"]
        command += [f"--queues={queues}", f"--concurrency={concurrency}", f"--hostname=worker{len(self.workers)}"]
        command += ["--without-mingle", "--without-gossip"]
        with open(self.folder / "workers.log", "ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "cwd": Path(__file__).parent}
            self.workers.append(subprocess.Popen(command, start_new_session=True, **options))
        return self.workers[-1]

    def kill(self, worker):
        """kill -9 the worker and its children."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
        self.workers.remove(worker)

    def give_up(self, reason):
        log = (self.folder / "workers.log").read_text(errors="replace")
        sys.exit(f"{log[-4000:]}\n{reason} The end of the workers' log is above.")

    def remove(self):
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        for worker in list(self.workers):
            self.kill(worker)
        shutil.rmtree(self.folder)
        if self.redis_url:
            with redis.Redis.from_url(self.redis_url) as client:
                if keys := list(client.scan_iter(f"*{self.prefix}*", 5000)):
                    client.unlink(*keys)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--redis", metavar="URL", default="", help="use this Redis as store and broker, not SQLite")
    parser.add_argument("--rows", type=int, default=10_000, help="how many CSV rows to import (default: 10000)")
    options = parser.parse_args()
    if options.rows < 1:
        parser.error("--rows must be at least 1")
    if options.redis:
        try:
            redis.Redis.from_url(options.redis, socket_connect_timeout=3, socket_timeout=3).ping()
        except (redis.RedisError, ValueError) as error:
            parser.error(f"cannot use that Redis: {error}")
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    deployment = Deployment(options.redis)
    django.setup()
    from demo_story import tell  # It needs Django, which needs the deployment's environment.

    tell(deployment, options.rows)


if __name__ == "__main__":
    main()
