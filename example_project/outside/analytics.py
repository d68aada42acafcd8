"""An analytics API. Its faults: "down", and "busy", which is a 429."""

from . import Unavailable, next_fault, query


class TooManyRequests(Exception):
    retry_after = 1


def track(name, order_id, idempotency_key=None):
    fault = next_fault("analytics")
    if fault == "down":
        raise Unavailable("Analytics answered 503")
    if fault == "busy":
        raise TooManyRequests("Analytics answered 429")
    query("INSERT OR IGNORE INTO events VALUES (?, ?, ?)", name, order_id, idempotency_key)


def events(order_id):
    return [event["name"] for event in query("SELECT name FROM events WHERE order_id = ?", order_id)]
