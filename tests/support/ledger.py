"""An account of what task bodies did, kept outside the store: a file that every process appends to."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

from celery import current_task

from celery_idem import current_job


def folder():
    return Path(os.environ["IDEM_TEST_FOLDER"])


def write(what, value=None, **more):
    entry = {"what": what, "value": value, "time": time.time(), "pid": os.getpid(), **more}
    with open(folder() / "ledger", "ab", buffering=0) as file:
        file.write(json.dumps(entry, default=repr).encode() + b"\n")


def note(what, value=None):
    """Write an entry for the running job. Returns its attempt."""
    job, queue = current_job(), current_task.request.delivery_info["routing_key"]
    write(what, value, id=job.id, attempt=job.attempt, key=job.idempotency_key, queue=queue)
    return job.attempt


def read(what=None):
    path = folder() / "ledger"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [SimpleNamespace(**entry) for entry in map(json.loads, lines) if what in (None, entry["what"])]


def values(what):
    return [entry.value for entry in read(what)]


def set_flag(name, on=True):
    """Flags let a test steer bodies in other processes."""
    (folder() / f"flag-{name}").touch() if on else (folder() / f"flag-{name}").unlink(missing_ok=True)


def flag(name):
    return (folder() / f"flag-{name}").exists()


def until(condition, timeout=30, message=""):
    """Wait for a condition, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s {message}"
        time.sleep(0.02)
    return value
