"""A task for real processes of both releases."""

from celery_idem import idempotent_task

from ...support import ledger


@idempotent_task(name="upgrade.charge")
def charge(label):
    ledger.note("charge", label)
    ledger.until(lambda: not ledger.flag(f"hold {label}"), 120)
    return label
