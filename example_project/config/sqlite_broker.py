"""Importing this tunes SQLite as Celery's broker. A project with a real broker has no need of it."""

from kombu.transport.sqlalchemy import Transport
from sqlalchemy import Engine, event

Transport.polling_interval = 0.05  # This transport refuses it as an option.


@event.listens_for(Engine, "connect")
def do_not_wait_for_the_disk(connection, record):
    connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")
