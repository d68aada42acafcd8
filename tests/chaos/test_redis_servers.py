"""Redis servers that are old, locked down, without a log, or restarted from a torn one."""

import json
import re
from importlib.resources import files

import pytest

from celery_idem import find_jobs
from celery_idem.model.rows import SECOND
from celery_idem.runtime.sweeper import Sweeper, sweep

from ..support import ledger
from ..support.faults import assert_consistent, intercepted, records
from ..support.ledger import until
from ..support.tasks import blocked, echo
from ..testing.test_users_tests import run
from .services import Redis

pytestmark = pytest.mark.stores("redis")


def test_the_scripts_use_nothing_that_redis_6_0_lacks(own):
    client = own(Redis()).client.connection_pool.get_connection()

    def mapping(reply):
        return reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))

    def newer(docs):
        """The words of a command's options that came after 6.0."""
        docs = mapping(docs)
        if tuple(map(int, docs.get(b"since", b"0").split(b"."))) >= (6, 1):
            yield docs.get(b"token", b"").decode()
        for argument in docs.get(b"arguments", ()):
            yield from newer(argument)

    scripts = [path.read_text() for path in files("celery_idem.stores.redis").iterdir() if path.name.endswith(".lua")]
    calls = re.findall(r"call\('([A-Z]+)'(?=(.*))", "\n".join(scripts))
    assert len(calls) > 40
    for command, rest in calls:
        client.send_command("COMMAND", "DOCS", command)
        (docs,) = mapping(client.read_response()).values()
        assert tuple(map(int, mapping(docs)[b"since"].split(b"."))) < (6, 1), command
        assert not set(newer(docs)) & set(re.findall(r"'([A-Z]+)'", rest)), (command, rest)


@pytest.mark.parametrize("line", ["user default on nopass ~* &* +@all -info", 'rename-command INFO ""'])
def test_a_redis_without_info_works(own, site, line):
    site.configure({"store": own(Redis(line)).url})
    assert echo(1) == 1
    Sweeper(site.engine)._sweep()
    assert site.engine.store.warnings() == []


@pytest.mark.parametrize("reply", [{}, {"used_memory": 1}, {"node": {"used_memory": 1}}, {"maxmemory": 1}])
def test_a_reply_to_info_may_lack_any_field(site, reply):
    with intercepted(site.engine.store._client, "info", lambda real, section: reply):
        assert (echo(1), site.engine.store.warnings()) == (1, [])


def test_no_copy_starts_while_the_store_refuses_one_workers_renewals(own, site):
    server = own(Redis("user holder on >secret ~* &* +@all -smembers"))
    site.configure({"store": server.url.replace("//", "//holder:secret@")})
    holder = site.worker(concurrency=1)
    site.configure({"store": server.url})
    job = blocked.delay("gate")
    until(lambda: ledger.values("blocked"))
    site.worker(concurrency=1)
    long_lapsed = site.engine.clock.now() + 4 * SECOND
    until(lambda: site.engine.clock.now() > long_lapsed)
    assert "takes commits but no renewals" in holder.output()
    ledger.set_flag("gate")
    assert job.get(30) == "gate"
    assert [attempt.error for attempt in site.engine.read(job.id).history] == [None]
    assert ledger.values("blocked") == ["gate"]


def test_status_and_the_deploy_check_say_that_there_is_no_log(own, site, tmp_path):
    server = own(Redis())
    site.configure({"store": server.url})
    status = site.start("-m", "celery", "-A", "tests.support.worker_app", "idem", "status")
    assert status.wait(60) == 0
    assert "no append-only log" in status.output()
    settings = f"CELERY_IDEM = {json.dumps({'store': server.url})}"
    assert "celery_idem.W003" in run(tmp_path, "django", "check", "--deploy", settings=settings)[1]
    server.client.config_set("appendonly", "yes")
    until(lambda: site.engine.store.warnings() == [])


def tear(server, *commands):
    """Leave the start of a script at the end of the log, as a crash does, and then have Redis replay it."""
    server.kill()
    with open(next(server.folder.rglob("*.incr.aof")), "ab") as log:
        log.write(b"".join(server.client.connection_pool.make_connection().pack_commands([("MULTI",), *commands])))
        log.write(b"*1\r\n$4\r\nEXEC\r\n")
    server.start()


def index_of(server, id):
    return next(key for key in server.client.scan_iter("*/s:*") if server.client.zscore(key, id) is not None)


def test_a_row_that_a_torn_log_left_outside_its_index_is_mended_in_bounded_steps(own, site):
    server = own(Redis("appendonly yes"))
    site.configure({"store": server.url})
    store, now = site.engine.store, site.engine.clock.now()
    store.repair(now, now)
    echo.delay_many(((number,) for number in range(3000)), countdown=3600)
    job = echo.apply_async(["stranded"], queue="low")
    tear(server, ("ZREM", index_of(server, job.id), job.id))
    assert job.id not in records(store)

    def scans():
        return server.client.info("commandstats").get("cmdstat_scan", {"calls": 0})["calls"]

    before = scans()
    store.repair(now, now)
    assert scans() == before + 1
    assert server.client.info("commandstats")["cmdstat_getrange"]["calls"] < 1100
    site.worker()
    assert job.get(30) == "stranded"
    until(lambda: server.client.hget(f"{{{site.name}}}/repair", "start").decode() == server.client.info()["run_id"])
    after = scans()
    store.repair(now, now)
    assert (scans(), find_jobs(state="PENDING").count()) == (after, 3000)


def test_an_entry_that_a_torn_log_left_in_an_old_index_runs_nothing_again(own, site):
    server = own(Redis("appendonly yes"))
    site.configure({"store": server.url})
    done = echo.delay("done")
    lane = index_of(server, done.id)
    assert echo("done") == "done"
    later = echo.apply_async(["later"], countdown=3600)
    tear(server, ("ZADD", lane, 1, done.id), ("ZADD", index_of(server, later.id), SECOND, done.id))
    sweep(site.engine, lambda phase: True)
    site.worker()
    assert echo.delay("next").get(30) == "next"
    assert (ledger.values("echo"), find_jobs(state="PENDING").count()) == (["done", "next"], 1)
    assert_consistent(site.engine.store)
