"""Facts that the shop announces. Any app may subscribe, and a workflow may wait for those with a key."""

from celery_idem import Event

order_completed = Event("order.completed")
transfer_received = Event("transfer.received", key="order_id")
refund_decided = Event("refund.decided", key="order_id")
