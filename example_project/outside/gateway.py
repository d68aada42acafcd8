"""A payment gateway. A request with a key that it has seen gets the first answer again, and moves no money.

Its faults: "down" moves no money; "timeout" and "hang" move it, and then give no answer; "decline" refuses a charge
with a new key.
"""

import hmac
import json
import time

from django.conf import settings
from django.test import Client

from . import Unavailable, next_fault, query


class CardDeclined(Exception):
    pass


def charge(order_id, cents, idempotency_key=None):
    """Returns the id of the charge."""
    return _book("charge", order_id, cents, idempotency_key)


def refund(charge_id, idempotency_key=None):
    [charged] = query("SELECT * FROM ledger WHERE id = ?", charge_id)
    return _book("refund", charged["order_id"], -charged["cents"], idempotency_key)


def transfer(order_id, cents, deliveries=1):
    """A buyer's bank transfer arrives, and the gateway calls the shop's webhook."""
    body = json.dumps({"order_id": order_id, "charge_id": _book("charge", order_id, cents, None), "cents": cents})
    for _ in range(deliveries):
        shop = Client(SERVER_NAME="localhost", headers={"Signature": signature(body.encode())})
        shop.post("/webhooks/transfer/", body, "application/json")


def signature(body):
    return hmac.new(settings.WEBHOOK_SECRET.encode(), body, "sha256").hexdigest()


def ledger(order_id):
    return query("SELECT * FROM ledger WHERE order_id = ? ORDER BY id", order_id)


def _book(kind, order_id, cents, key):
    fault = next_fault("gateway")
    if fault == "down":
        raise Unavailable("The gateway answered 503")
    if fault == "decline" and kind == "charge":
        kind, cents = "decline", 0
    [entry] = query(
        "INSERT INTO ledger (kind, order_id, cents, key) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (key) DO UPDATE SET requests = requests + 1 RETURNING id, kind",
        *(kind, order_id, cents, key),
    )
    if fault == "hang":
        time.sleep(120)
    if fault in ("hang", "timeout"):
        raise Unavailable("The gateway did not answer")
    if entry["kind"] == "decline":
        raise CardDeclined("The card was declined")
    return entry["id"]
