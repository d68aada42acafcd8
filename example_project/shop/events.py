"""Facts that the shop announces. Any app may subscribe."""

from celery_idem import Event

order_completed = Event("order.completed")
