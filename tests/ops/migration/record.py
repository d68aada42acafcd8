"""Writes the fixtures, with the code of the old release: `python -m tests.ops.migration.record`.

A fixture has the raw store as the scenes left it, and what the old release went on to do from there.
"""

import gzip
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from unittest.mock import patch
from uuid import uuid4

import django
import redis
from celery import Celery
from django.conf import settings
from django.core.management import call_command
from django.db import connection

from ...support import servers
from . import dumps, release

LEASE = 30


class Faults:
    """What a scene can do to the old release, by way of its private names."""

    idem = None

    def run_one(self, queue):
        from celery_idem.record import Lane, Phase, Shelf

        shelves = map(Shelf.parse, self.idem.engine.store.shelves())
        [lane] = [s.lane for s in shelves if s.phase is Phase.READY and Lane.parse(s.lane).queue == queue]
        assert self.idem._run_next(lane)

    def die_in(self, queue):
        """Run the body of the queue's first job, and leave it under its lease."""
        from celery_idem.harness import Crash

        with patch("celery_idem.harness.recover"), patch.object(self.idem.engine, "before_record", side_effect=Crash):
            self.run_one(queue)

    def revoke_message(self, id):
        from celery_idem.flows.native import revoke_ahead

        revoke_ahead(self.idem.engine, [id])

    def damage(self, name):
        from celery_idem.stores import Change, Write

        store = self.idem.engine.store
        [row] = store.read([self.ids[name]]).values()
        store.commit(Change("damage", [Write(row.id, row.version, row.shelf, row.due, "", row.data[:30])]))

    def defer_garbage(self):
        self.idem.engine.transactions.defer('1{"orders":[{"a":', awaited=False)

    def keeping_entries(self):
        """The sender dies between delivering its entries and deleting them."""
        return patch("celery_idem.django.outbox.Outbox.delete")

    def dying_at_commit(self):
        return patch.object(self.idem.engine.transactions, "_committed")


@contextmanager
def harness(store, client, relays):
    from celery_idem.engine import Engine

    from celery_idem.harness import Harness

    prefix = f"record-{uuid4().hex}"
    app = Celery("upgrade", fixups=[], broker="memory://", accept_content=["json", "pickle"])
    app.conf.idem = {"store": servers.URLS["redis"] if store == "redis" else "django", "prefix": prefix, "lease": LEASE}
    app.set_default()
    try:
        with Harness(app, Engine.of(app).store, commits=relays) as idem:
            yield idem, prefix
    finally:
        for key in client.scan_iter(f"{{{prefix}}}:*", 5000):
            client.unlink(key)


def before(store, client):
    from .play import Scene, play

    dumps.load_tables(connection, dict.fromkeys(dumps.TABLES, ()))
    with harness(store, client, relays=False) as (Faults.idem, prefix):
        scenes, idem = [type(kind.__name__, (kind, Faults), {})({}) for kind in Scene.__subclasses__()], Faults.idem
        play(idem, [scene.before() for scene in scenes])
        idem.advance(2 * LEASE)
        now = idem.engine.clock.now()
        messages = [
            {"name": sent["task"], "args": args, "kwargs": kwargs, "countdown": (due - now) / 1e6}
            | {"task_id": sent["id"], "chain": sent["chain"], "link": sent["callbacks"], "link_error": sent["errbacks"]}
            for due, args, kwargs, sent in idem._offline._messages
        ]
        fixture = {"now": now, "ids": {scene.name: scene.ids for scene in scenes}, "messages": messages}
        text = json.dumps(fixture | {"tables": dumps.dump_tables(connection), "keys": dumps.dump_keys(client, prefix)})
    for folder in (sysconfig.get_path("purelib"), str(release.ROOT), os.getcwd()):  # In tracebacks.
        text = text.replace(folder, "")
    return json.loads(text)


def after(store, client, fixture):
    from .play import play_after

    with harness(store, client, relays=True) as (idem, prefix):
        dumps.load_tables(connection, fixture["tables"])
        dumps.load_keys(client, prefix, fixture["keys"])
        idem.engine.clock.ahead = fixture["now"] - idem.engine.clock.now()
        return play_after(idem, fixture["ids"], json.loads(json.dumps(fixture["messages"])))


def record(store):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{store}.sqlite3"}
    settings.configure(INSTALLED_APPS=["celery_idem.django"], DATABASES={"default": database}, USE_TZ=True)
    django.setup()
    call_command("migrate", verbosity=0, skip_checks=True)
    from . import scenes  # noqa: F401

    client = redis.Redis.from_url(servers.URLS["redis"], decode_responses=True)
    with patch("celery_idem.worker.run.gethostname", return_value="worker"):
        fixture = before(store, client)
        first, second = after(store, client, fixture), after(store, client, fixture)
    # An idempotency key that both goes agree on comes from the stored data. The others are drawn afresh.
    for name, scene in first.items():
        for one, other in zip(scene["ran"], second[name]["ran"], strict=True):
            if one[3] != other[3]:
                one[3] = other[3] = None
    assert first == second
    text = json.dumps(fixture | {"expected": first}, indent=1)
    (dumps.FOLDER / f"{store}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def main():
    with tempfile.TemporaryDirectory() as folder:
        release.unpack(folder)
        for store in ("redis", "sql"):
            command = [sys.executable, "-m", __spec__.name, store]
            subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": str(release.ROOT)}, check=True)


if __name__ == "__main__":
    record(sys.argv[1]) if sys.argv[1:] else main()
