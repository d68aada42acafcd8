"""Ordered limits on real workers, through retries and kills."""

import os
import signal
from collections import defaultdict
from itertools import groupby

from celery_idem import Limit, RetryPolicy, current_job, idempotent_task

from ..support import ledger
from ..support.ledger import until

CUSTOMERS, EVENTS = 1000, 3
STUCK = [(7, 0), (500, 1)]


@idempotent_task(limit=Limit(ordered=True, per="customer"), retry=RetryPolicy(wait=0.2))
def apply(customer, event):
    if customer % 25 == event and not current_job().snapshot.history:
        raise ConnectionError
    if (customer, event) in STUCK and not current_job().snapshot.crashes:
        ledger.write("stuck", customer)
        until(lambda: False, 200)
    ledger.write("applied", [customer, event])


def test_the_webhooks_of_each_customer_are_applied_in_order_while_customers_run_side_by_side(site):
    site.configure({"lease": 5}, imports=[__name__])
    workers = [site.worker(wait=False) for _ in range(2)]
    apply.delay_many((customer, event) for event in range(EVENTS) for customer in range(CUSTOMERS))

    # Two customers are in their bodies at once, and others have gone past them.
    child, other = until(lambda: len(stuck := ledger.read("stuck")) == 2 and stuck, 120)
    assert len(ledger.read("applied")) > CUSTOMERS
    os.kill(child.pid, signal.SIGKILL)
    next(worker for worker in workers if worker.pid == os.getpgid(other.pid)).kill()

    until(lambda: len({tuple(each) for each in ledger.values("applied")}) == CUSTOMERS * EVENTS, 180)
    lines = defaultdict(list)
    for customer, event in ledger.values("applied"):
        lines[customer].append(event)
    # A killed worker may have applied an event without recording it, and then it is applied again at once.
    assert {tuple(event for event, _ in groupby(line)) for line in lines.values()} == {tuple(range(EVENTS))}
