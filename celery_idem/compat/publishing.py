"""Publishes wake-up messages, on a connection of its own to whichever of the app's brokers answers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

from celery import Celery

HEADER = "celery_idem"
# By default kombu waits for ever on a broker that has stopped answering.
TIMEOUTS = dict.fromkeys(("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout"), 5)


class Publisher:
    """For one thread at a time."""

    def __init__(self, app: Celery) -> None:
        self._app = app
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
        listening = getattr(getattr(self._worker, "consumer", None), "connection", None)
        if listening and (broker := _address(listening)) != self._followed:
            self._followed = broker
            self._disconnect()
        for wake in wakes:
            if self._producer:
                with suppress(Exception):  # The broker may have closed an idle connection, or gone down since.
                    self._send(task, queue, options, wake)
                    continue
            self._producer = self._app.amqp.Producer(self._connect(), auto_declare=False)
            self._send(task, queue, options, wake)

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
            connection = self._app.connection_for_write(transport_options={**TIMEOUTS, **connection.transport_options})
        if url:
            connection.switch(url)  # It keeps the list, which for Redis Sentinel names the sentinels.
        return connection

    def _disconnect(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            producer.connection.collect()

    def _send(self, task: str, queue_name: str, options: Mapping[str, Any], wake: Mapping[str, Any]) -> None:
        app = self._app
        queue = app.amqp.queues[queue_name]
        exchange, routing_key = options.get("exchange"), options.get("routing_key")
        if not (exchange and routing_key) and queue.exchange.type == "direct":
            exchange, routing_key = "", queue.name
        headers = {"lang": "py", "task": options.get("via", task), "id": str(uuid4()), "ignore_result": True}
        headers.update({"timelimit": [options.get("time_limit"), options.get("soft_time_limit")], HEADER: wake})
        try:
            self._producer.publish(
                # With None for its keyword arguments, a worker on which this task is still plain cannot run it.
                ([], None, {}),
                exchange=queue.exchange.name if exchange is None else exchange,
                routing_key=routing_key or queue.routing_key,
                declare=[queue],
                headers=headers,
                priority=options.get("priority"),
                serializer=app.conf.task_serializer,
                delivery_mode=app.conf.task_default_delivery_mode,
            )
        except Exception:
            self._disconnect()
            raise


def _address(connection: Any) -> str:
    return f"{connection.hostname}:{connection.port}/{connection.virtual_host}"
