"""Publishes the library's messages, on a connection of its own to whichever of the app's brokers answers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from threading import RLock
from typing import Any
from uuid import uuid4

from celery import Celery

HEADER = "celery_idem"
DELIVERIES = "x-delivery-count"  # Set by a quorum queue.
# By default kombu waits for ever on a broker that has stopped answering.
TIMEOUTS = dict.fromkeys(("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout"), 5)


class Publisher:
    """For one thread at a time."""

    def __init__(self, app: Celery, **transport_options: Any) -> None:
        self._app, self._transport_options = app, transport_options
        self._worker: Any = None
        self._producer: Any = None
        self._followed: str | None = None
        # In a thread, this import could outlast a fork's patience, and the child would inherit its lock.
        with suppress(Exception):  # Publishing reports it.
            app.connection_for_write().get_transport_cls()

    def follow(self, worker: Any) -> None:
        """Prefer the broker that this worker listens to. It stays with the second of a list when the first is back."""
        self._worker = worker

    def reset(self) -> None:
        """Forget the connection without closing it, as a forked child must."""
        self._producer = None

    def publish(self, task: str, queue: str, options: Mapping[str, Any], wakes: Sequence[Mapping[str, Any]]) -> None:
        """Send one message for each of `wakes`, which becomes its header. Raises if no broker takes them."""
        app, target = self._app, self._app.amqp.queues[queue]
        exchange, routing_key = options.get("exchange"), options.get("routing_key")
        if not (exchange and routing_key) and target.exchange.type == "direct":
            exchange, routing_key = "", target.name
        headers = {"lang": "py", "task": options.get("via", task), "ignore_result": True}
        headers["timelimit"] = [options.get("time_limit"), options.get("soft_time_limit")]
        for wake in wakes:
            self.send(
                # With None for its keyword arguments, a worker on which this task is still plain cannot run it.
                ([], None, {}),
                exchange=target.exchange.name if exchange is None else exchange,
                routing_key=routing_key or target.routing_key,
                declare=[target],
                headers={**headers, "id": str(uuid4()), HEADER: wake},
                priority=options.get("priority"),
                serializer=app.conf.task_serializer,
                delivery_mode=app.conf.task_default_delivery_mode,
            )

    def send(self, body: Any, **options: Any) -> None:
        """Takes the arguments of kombu's `Producer.publish`."""
        listening = getattr(getattr(self._worker, "consumer", None), "connection", None)
        if listening and (broker := _address(listening)) != self._followed:
            self._followed = broker
            self._disconnect()
        if self._producer:
            with suppress(Exception):  # The broker may have closed an idle connection, or gone down since.
                return self._send(body, options)
        self._producer = self._app.amqp.Producer(self._connect(), auto_declare=False)
        return self._send(body, options)

    def _send(self, body: Any, options: Mapping[str, Any]) -> None:
        try:
            self._producer.publish(body, **options)
        except Exception:
            self._disconnect()
            raise

    def _connect(self) -> Any:
        """Try each broker once. Kombu goes on to the next only between retries, with a pause before each."""
        brokers = [self._connection(url) for url in self._app.connection_for_write().alt or [None]]
        *others, last = sorted(brokers, key=lambda broker: _address(broker) != self._followed)
        for broker in others:
            with suppress(Exception):
                return broker.ensure_connection(max_retries=0)
        return last.ensure_connection(max_retries=0)

    def _connection(self, url: str | None) -> Any:
        connection = self._app.connection_for_write()
        if connection.transport.driver_type in ("redis", "amqp"):
            options = {**TIMEOUTS, **connection.transport_options, **self._transport_options}
            connection = self._app.connection_for_write(transport_options=options)
        if url:
            connection.switch(url)  # It keeps the list, which for Redis Sentinel names the sentinels.
        return connection

    def _disconnect(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            producer.connection.collect()


_copying = RLock()  # A pool of threads ends messages in each of them.


def send_copy(worker: Any, message: Any, queue: str) -> None:
    """Put a fresh copy of a message at the end of an AMQP queue, and wait for the broker to confirm it."""
    # Kombu has unpacked the body already, and RabbitMQ refuses a `user_id` that is not the publisher's.
    headers = {name: value for name, value in message.headers.items() if name not in (DELIVERIES, "compression")}
    headers["redelivered"] = True
    kept = ("correlation_id", "reply_to", "priority", "delivery_mode", "message_id", "timestamp", "type", "app_id")
    options = {name: message.properties[name] for name in kept if name in message.properties}
    options.update(content_type=message.content_type, content_encoding=message.content_encoding, headers=headers)
    with _copying:
        _confirming(worker).send(message.body, exchange="", routing_key=queue, timeout=5, confirm_timeout=5, **options)


@cache
def _confirming(worker: Any) -> Publisher:
    publisher = Publisher(worker.app, confirm_publish=True)
    publisher.follow(worker)
    return publisher


def _address(connection: Any) -> str:
    return f"{connection.hostname}:{connection.port}/{connection.virtual_host}"
