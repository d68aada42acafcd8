"""A crash at every boundary: before and after each store write and each message, in turn."""

import itertools
import os
from contextlib import suppress
from types import SimpleNamespace

import pytest
from django.db import transaction

from celery_idem import Batch, Limit, StoreUnavailable, chain, current_job, group, idempotent_task, step
from celery_idem.machine import members
from celery_idem.runtime.engine import Engine

from ..support import ledger, shop
from ..support.faults import assert_consistent, assert_empties, intercepted
from ..support.ledger import set_flag
from ..support.shop import audit, charge, critical, effects, mail, ship, whole_order
from ..support.tasks import broken, echo


class Died(BaseException):
    pass


@idempotent_task
def upload(order):
    with Batch(on_success=summary.s(order)) as batch:
        batch.add(charge.si(order))
        batch.add([row.si(order), audit.si(order)])


@idempotent_task
def row(order):
    current_job().batch.add(ship.si(order))


@idempotent_task
def summary(status, order):
    ledger.note("mail", order)


def send_order(site, order):
    return whole_order(order).delay()


def send_batch(site, order):
    return chain(upload.si(order)).delay()


def send_in_transaction(site, order):
    with transaction.atomic(site.alias):
        return whole_order(order).delay()


def check_order(seen):
    assert (seen[:3], sorted(seen[3:])) == (["charge", "reserve", "ship"], ["audit", "mail"])


def check_batch(seen):
    assert (sorted(seen[:3]), seen[3:]) == (["audit", "charge", "ship"], ["mail"])


def check_undo(seen):
    assert seen == ["charge", "reserve", "release", "refund"]


WORK = {
    "order": (send_order, check_order),
    "undo": (send_order, check_undo),
    "batch": (send_batch, check_batch),
    "transaction": (send_in_transaction, check_order),
}


class Fault:
    """Strikes at one write. A process that has died does nothing more, whatever its `finally` blocks would like."""

    def __init__(self, kind, number):
        self.kind, self.left, self.struck = kind, number, False

    def __call__(self, commit, change):
        if self.struck and self.kind.startswith("dies"):
            raise Died
        self.left -= 1
        if self.left:
            return commit(change)
        self.struck = True
        if self.kind != "dies before":
            commit(change)
        if self.kind == "is sent twice":
            return commit(change)
        raise Died if self.kind.startswith("dies") else StoreUnavailable("The reply was lost")


KINDS = ("dies before", "dies after", "loses its reply", "is sent twice")


@pytest.mark.stores("memory", "redis")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("work", WORK)
def test_work_ends_right_whichever_write_is_hit(site, local, work, kind):
    hit_each_write(site, local, work, kind)


@pytest.mark.stores("postgres")
@pytest.mark.parametrize(("work", "kind"), list(zip(WORK, KINDS, strict=True)))
def test_work_ends_right_whichever_write_to_a_database_is_hit(site, local, work, kind):
    hit_each_write(site, local, work, kind)


def hit_each_write(site, local, work, kind):
    (send, check), engine = WORK[work], local.engine
    set_flag("ship refuses", work == "undo")
    for order in itertools.count(1):
        fault, accepted = Fault(kind, order), work == "transaction"  # That commits before the first write.
        with intercepted(engine.store, "commit", fault), suppress(Died, StoreUnavailable):
            send(site, order)
            accepted = True
            local.drain()
        assert_consistent(engine.store)
        engine.transactions.deliver_outbox()
        if not accepted:
            send(site, order)
        for _ in range(3):
            local.advance(61)
            local.drain()
        check(effects(order))
        # Only a body whose record was not written may have run twice.
        bodies = [entry for entry in ledger.read() if entry.what in shop.NAMES and entry.value == order]
        assert len(bodies) - len(effects(order)) <= (kind == "dies before")
        if not fault.struck:
            break
    assert order > 10
    assert_empties(site, local)


def die_while_sending(alias):
    """Runs in a process of its own. Each child is killed at a later moment, until one lives."""
    set_flag("counting")
    for work in ("order", "transaction"):
        for number in itertools.count(1):
            (ledger.folder() / "moments").write_bytes(b"")
            set_flag(f"die-at-{number}")
            if not (child := os.fork()):
                shop.make_mortal()
                WORK[work][0](SimpleNamespace(alias=alias), f"{work} {number}")
                Engine.of().waker.flush()
                os._exit(0)
            status = os.waitpid(child, 0)[1]
            set_flag(f"die-at-{number}", False)
            if not os.WIFSIGNALED(status):
                break
            ledger.write(work, number)


@pytest.mark.stores("redis", "postgres")
def test_what_a_killed_sender_had_written_still_runs(site):
    site.configure({"lease": 20}, imports=[__name__])
    site.worker()
    code = f"from {__name__} import die_while_sending; die_while_sending({site.alias!r})"
    sender = site.python(code, env={"IDEM_TEST_MORTAL": "commit publish"})
    assert sender.wait(90) == 0, sender.output()
    orders = [f"{work} {number}" for work in ("order", "transaction") for number in ledger.values(work)]
    assert {"order 2", "transaction 1", "transaction 2"} < set(orders)
    for order in orders[1:]:
        ledger.until(lambda order=order: len(effects(order)) == 5, message=order)
        check_order(effects(order))
    assert (orders[0], effects(orders[0])) == ("order 1", [])


@pytest.mark.stores("redis")
def test_work_ends_right_whichever_message_a_workers_process_is_killed_at(site):
    """With IDEM_TEST_MORTAL="commit publish" it is killed at each write too, which takes minutes."""
    site.configure({"lease": 5}, imports=[__name__])
    site.worker(env={"IDEM_TEST_MORTAL": os.environ.get("IDEM_TEST_MORTAL", "publish")})
    for work in ("order", "batch"):
        send, check = WORK[work]
        for number in itertools.count(1):
            order = f"{work} {number}"
            (ledger.folder() / "moments").write_bytes(b"")
            deaths = len(ledger.read("died"))
            set_flag(f"die-at-{number}")
            set_flag("counting")
            send(site, order).get(60)
            ledger.until(lambda order=order: "mail" in effects(order))
            set_flag("counting", False)
            set_flag(f"die-at-{number}", False)
            check(effects(order))
            if len(ledger.read("died")) == deaths:
                break
        assert number > 1


@idempotent_task(limit=Limit(concurrency=1, per="account"))
def limited(account, number):
    pass


@pytest.mark.stores("memory", "redis", "postgres", "mariadb", "sqlite")
def test_a_store_is_empty_again_once_everything_has_expired(site, local):
    large = "x" * 5000
    set_flag("ship refuses")
    critical(1).delay()
    chain(step(echo.si(large), undo=echo.si(large + "undo")), group(broken.si(large), mail.si(1))).delay()
    chain(echo.si(n) for n in range(60)).delay()
    # More parts than one commit deletes.
    group(echo.si(n % 5) for n in range(5 * members.PAGE)).delay()
    group(echo.si("revoked"), chain(echo.si("never"))).delay().revoke()
    upload.delay(2)
    with suppress(ZeroDivisionError), Batch("abandoned") as batch:
        batch.add(limited.si(n % 2, n) for n in range(6))
        raise ZeroDivisionError
    echo.apply_async(["expires"], countdown=20, expires=10)
    local.drain()
    local.advance(21)
    local.drain()
    assert_consistent(local.engine.store)
    assert_empties(site, local)
