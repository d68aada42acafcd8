"""Celery's own canvases and messages, with idempotent and plain tasks mixed, on real workers."""

import os
import signal
import time
from collections import Counter

import pytest
import redis
from celery import chain, chord, group, shared_task
from celery.exceptions import ChordError, TaskRevokedError, WorkerLostError

from celery_idem import PER_CALL, BadArguments, ResultUnavailable, get_job, idempotent_task

from ..support import ledger, servers
from ..support.ledger import until
from ..support.tasks import add, blocked, broken, callback, echo, flaky


@shared_task
def plain(value, name="plain"):
    ledger.write(name, value)
    return value


@shared_task
def plain_failure(*_):
    raise KeyError("plain")


@shared_task
def plain_errback(request, error, traceback, name):
    ledger.write(name, [request.id, repr(error)])


@shared_task(bind=True)
def plain_replaced(self, value):
    return self.replace(echo.si(value))


@idempotent_task(bind=True)
def replaced(self, how):
    ledger.note("replaced", how)
    ways = {
        "idempotent": add.si(20, 1),
        "plain": chain(plain.si(30), add.s(1), plain.s()),
        "group": group(plain.si(40), add.si(40, 1)),
        "failure": chain(plain.si(50), plain_failure.s()),
    }
    return self.replace(ways[how])


@idempotent_task(key=PER_CALL)
def each(value):
    ledger.note("each", value)
    return value


@idempotent_task(ttl=0)
def sync(value):
    ledger.note("sync", value)
    until(lambda: ledger.flag(value))
    return value


@idempotent_task
def size(values):
    return len(values)


@idempotent_task
def opaque():
    return object()


@idempotent_task(key=lambda value: os.kill(os.getpid(), signal.SIGKILL))
def deadly_key(value):
    ledger.note("deadly", value)


@idempotent_task
def impatient_sender(name):
    attempt = ledger.note("sender", name)
    chain(each.si(name), plain.s("after each")).delay()
    if attempt == 1:
        raise ConnectionError


def deploy(site, **celery):
    backend = {"result_backend": servers.URLS["redis"], "result_expires": 300}
    backend["result_backend_transport_options"] = {"global_keyprefix": f"{site.name}:"}
    site.configure({"lease": 20}, imports=[__name__], **{**backend, **celery})


def test_canvases_mix_idempotent_and_plain_tasks(site):
    deploy(site)
    site.worker()
    assert chain(plain.si(1), add.s(1), add.s(1), plain.s()).delay().get(30) == 3
    assert chain(add.si(1, 1), plain.s("again"), add.s(1)).delay().get(30) == 3
    assert (ledger.values("add"), ledger.values("again")) == ([[1, 1], [2, 1]], [2])

    assert group(add.s(1, 1), plain.s(7), add.s(1, 1), flaky.s("f", 2)).delay().get(30) == [2, 7, 2, "f"]
    members = [add.s(1, 1), plain.s(8), add.s(1, 1), add.s(5, 5)]
    assert chord(members, callback.s("chord")).delay().get(30) == [2, 8, 2, 10]
    assert chain(echo.si(6), group(add.s(1), plain.s()), plain.s("nested")).delay().get(30) == [7, 6]
    assert (ledger.values("chord"), ledger.values("nested")) == ([[2, 8, 2, 10]], [[7, 6]])

    add.apply_async((1, 1), link=[plain.s("link"), callback.s("idempotent link")], link_error=plain.s("never"))
    plain.apply_async((9,), link=callback.s("from plain"))
    for name, value in ("link", 2), ("idempotent link", 2), ("from plain", 9):
        assert until(lambda: ledger.values(name)) == [value]  # noqa: B023

    errbacks = [plain_errback.s("errback"), callback.s("failed id"), add.si(60, 1)]
    failed = broken.apply_async(("b",), link=plain.s("never"), link_error=errbacks)
    with pytest.raises(ValueError, match="b"):
        failed.get(30)
    assert ledger.values("errback") == [[failed.id, "ValueError('b')"]]
    assert until(lambda: ledger.values("failed id")) == [failed.id]
    until(lambda: [60, 1] in ledger.values("add"))
    with pytest.raises(ValueError, match="c"):
        chain(broken.si("c"), plain.s("never")).delay().get(30)
    with pytest.raises((ChordError, ValueError), match="d"):  # Whichever of the two results Celery sees first.
        chord([broken.si("d"), plain.si(1)], plain.s("never")).delay().get(30)
    with pytest.raises(ResultUnavailable):
        chain(opaque.si(), plain.s("never")).delay().get(30)
    assert chain(opaque.si(), plain.si(4)).delay().get(30) == 4

    resumed = chain(broken.si("e"), plain.s("resumed")).delay()
    until(lambda: resumed.state == "FAILURE" and get_job(resumed.parent.id).failed())
    ledger.set_flag("mended")
    assert get_job(resumed.parent.id).retry()
    assert until(lambda: ledger.values("resumed")) == ["e"]

    named = add.apply_async((1, 1), task_id="order-1")
    assert (named.id, named.get(30), get_job("order-1").name) == ("order-1", 2, add.name)
    assert site.app.AsyncResult("order-1").get(30) == 2
    assert add.apply_async((70, 1), task_id="order-1").get(30) == 71
    assert site.app.backend.get_task_meta("order-1", cache=False)["result"] == 71
    assert site.app.send_task(add.name, kwargs={"x": 1, "y": 1}).get(30) == 2

    assert chain(plain_replaced.si("swapped"), plain.s()).delay().get(30) == "swapped"
    for how, value in ("idempotent", 21), ("plain", 31), ("group", [40, 41]):
        assert chain(replaced.si(how), plain.s()).delay().get(30) == value
        assert replaced.delay(how).get(30) == value
    with pytest.raises(KeyError, match="plain"):
        replaced.delay("failure").get(30)
    assert ledger.values("replaced") == ["idempotent", "plain", "group", "failure"]

    impatient_sender.delay("sent twice").get(30)
    until(lambda: len(ledger.read("after each")) == 2)
    assert ledger.values("each") == ["sent twice"]
    assert not ledger.read("never")
    assert set(Counter(map(tuple, ledger.values("add"))).values()) == {1}


@pytest.mark.stores("redis")
def test_a_message_is_one_call_however_often_it_arrives_and_one_that_makes_no_sense_fails_visibly(site):
    deploy(site, accept_content=["json", "pickle"])
    send = site.app.send_task
    for task in each, echo, sync:
        send(task.name, ["doubled"], chain=[plain.s(f"after {task.name}")])
    with redis.Redis.from_url(servers.URLS["redis"]) as broker:
        broker.lpush(f"{site.name}:celery", *broker.lrange(f"{site.name}:celery", 0, -1) * 2)
    ledger.set_flag("doubled")
    site.worker()
    wrong = send(add.name, [1], link_error=plain_errback.s("errback"))
    bad_link = send(add.name, [1, 2], link=[{"no": "signature"}])
    deadly = send(deadly_key.name, [1])
    with pytest.raises(BadArguments, match="cannot take this call"):
        wrong.get(30)
    assert (get_job(wrong.id).name, get_job(wrong.id).args) == (add.name, [1])
    assert until(lambda: ledger.values("errback"))[0][0] == wrong.id
    with pytest.raises(TypeError):
        bad_link.get(30)
    with pytest.raises(WorkerLostError, match="kills the process"):
        deadly.get(90)
    assert until(get_job(deadly.id).failed)
    assert chain(plain.si(1), add.s(1, 2, 3)).delay().get(30, propagate=False).args[0].startswith(add.name)

    assert send(size.name, [{1, 2}], serializer="pickle").get(30) == 2

    # A reused id of a `ttl=0` task is a change like any other.
    first = sync.apply_async(["changed"], task_id="sync-1")
    until(lambda: "changed" in ledger.values("sync"))
    second = sync.apply_async(["changed"], task_id="sync-1")
    ledger.set_flag("changed")
    assert (first.get(30), second.get(30)) == ("changed", "changed")
    assert send(sync.name, ["changed"], task_id="sync-2").get(30) == "changed"
    assert ledger.values("sync") == ["doubled"] + ["changed"] * 3

    # A later step can be revoked before it exists, and a countdown is spent in the store.
    last = chain(blocked.si("go"), echo.si("revoked"), plain.s("never")).delay()
    site.app.control.revoke(last.parent.id, reply=True, limit=1, timeout=30)
    ledger.set_flag("go")
    sent = time.time()
    delayed = send(echo.name, ["delayed"], countdown=2)
    with pytest.raises(TaskRevokedError):
        send(echo.name, ["expired"], expires=-1).get(30)
    assert delayed.get(30) == "delayed"
    assert ledger.read("echo")[-1].time >= sent + 2
    until(lambda: ledger.read("unblocked"))
    assert get_job(last.parent.parent.id).get(30) == "go"
    assert until(get_job(last.parent.id).ready)
    assert last.parent.state == "REVOKED"

    assert (ledger.values("each"), ledger.values("echo")) == (["doubled"], ["doubled", "delayed"])
    assert [ledger.values(f"after {task.name}") for task in (each, echo, sync)] == [["doubled"]] * 3
    assert not ledger.read("never") + ledger.read("add") + ledger.read("deadly")


@pytest.mark.stores("memory")
def test_a_mixed_canvas_runs_to_its_end_without_a_broker(local):
    chain(add.si(1, 1), plain.s(), add.s(1), callback.s()).delay()
    chain(add.si(1, 1), plain_failure.s(), plain.s("never")).delay()
    local.drain()
    assert [(entry.what, entry.value) for entry in ledger.read()] == [
        ("add", [1, 1]),
        ("plain", 2),
        ("add", [2, 1]),
        ("callback", 3),
    ]


OLD_RELEASE = """
from celery import shared_task
from tests.support import ledger

@shared_task(name="tests.support.tasks.echo")
def echo(value=None):
    ledger.write("plain echo", value)
"""


@pytest.mark.stores("redis")
def test_a_rolling_deploy_loses_nothing_and_runs_nothing_unguarded(site, tmp_path):
    (tmp_path / "old_release.py").write_text(OLD_RELEASE)
    site.configure({"lease": 4}, imports=["old_release"])
    old = site.worker(pool="solo", env={"PYTHONPATH": str(tmp_path)})
    converted, unknown = echo.delay("converted"), add.delay(1, 2)
    until(lambda: "not a mapping" in old.output() and "unregistered task" in old.output())
    old.terminate()
    old.wait(60)
    assert not ledger.read()
    assert (converted.state, unknown.state) == ("PENDING", "PENDING")

    in_flight = (
        "import old_release; from celery import chain; old_release.echo.delay('converted');"
        "old_release.echo.apply_async(['in flight'], link=old_release.echo.si('linked'), retries=1, countdown=1);"
        "app.conf.task_protocol = 1; del app.amqp; old_release.echo.delay('protocol 1')"
    )
    assert site.python(in_flight, env={"PYTHONPATH": str(tmp_path)}).wait(60) == 0
    site.configure(imports=["tests.support.tasks"])
    site.worker()
    assert (converted.get(30), unknown.get(30)) == ("converted", 3)
    until(lambda: {"linked", "protocol 1"} <= set(ledger.values("echo")))
    assert sorted(ledger.values("echo")) == ["converted", "in flight", "linked", "protocol 1"]
    assert {entry.value: entry.attempt for entry in ledger.read() if entry.attempt != 1} == {"in flight": 2}


@pytest.mark.stores("redis")
def test_messages_wait_in_the_broker_while_a_worker_has_no_store(site, tmp_path):
    deploy(site)
    store = site.conf["idem"]["store"]
    site.configure({"store": f"unix://{tmp_path}/absent.sock"})
    cut_off = site.worker()
    site.configure({"store": store})
    results = [site.app.send_task(echo.name, ["direct"]), chain(plain.si("chained"), echo.s()).delay()]
    until(lambda: all(cut_off.output().count(f"Message {result.id}") > 1 for result in results))
    cut_off.terminate()
    cut_off.wait(60)
    assert not ledger.read("echo")
    site.worker()
    assert [result.get(30) for result in results] == ["direct", "chained"]
    assert sorted(ledger.values("echo")) == ["chained", "direct"]
