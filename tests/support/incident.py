"""The night on which 4,000 charges failed, and the tasks that the tests of the operator's tools share."""

from celery_idem import RetryPolicy, find_jobs, idempotent_task
from celery_idem.harness import Harness
from celery_idem.machine import lifecycle

from . import ledger
from .tasks import broken

ORDERS = 4000
CAUSE = "the gateway's certificate has expired"
ONCE = RetryPolicy(attempts=1)


class GatewayDown(Exception):
    pass


@idempotent_task(name="pay.charge", queue="critical", retry=ONCE)
def charge(order_id: int):
    if not ledger.flag("renewed"):
        raise GatewayDown(CAUSE)
    ledger.write("charged", order_id)


@idempotent_task(name="pay.log_in", retry=ONCE)
def log_in(user, password, options=None):
    if user != "ok":
        raise PermissionError(f"{user} cannot log in with {password}")
    return {"user": user, "session": {"accessToken": "tok-31337"}, "echo": password}


@idempotent_task(name="pay.wire", on_crash="fail")
def wire(amount):
    ledger.write("wired", amount)


def happen(site):
    """Fail the charges, beside three failures that have nothing to do with them."""
    site.configure({"lease": 30}, imports=[__name__, "tests.support.tasks"])
    with Harness(site.app, site.engine.store) as harness:
        charge.delay(0)
        broken.delay_many((name,) for name in "abc")
        harness.drain()
        # The others are given the first one's error in bulk: running each would double the test's time.
        (first,) = find_jobs(charge)
        charge.delay_many((order,) for order in range(1, ORDERS))
        list(find_jobs(charge, "PENDING").steps(lambda tx, job: not lifecycle.fail(tx, job, first.snapshot.error)))


def assert_held():
    """A worker has run something else since the retry, and has left the paused charges alone."""
    broken.delay("after the retry").get(60, propagate=False)
    assert find_jobs(charge, "PENDING").count() == ORDERS


def assert_mended():
    ledger.until(lambda: find_jobs(charge, "SUCCESS").count() == ORDERS, 120)
    assert sorted(ledger.values("charged")) == list(range(ORDERS))
    assert find_jobs(broken, "FAILURE").count() == 4
    assert len(ledger.values("broken")) == 4
