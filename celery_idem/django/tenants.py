"""Scopes under django-tenants: a call's scope is the connection's schema, and a job runs in its schema."""

import asyncio
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections
from django_tenants.utils import get_public_schema_name, get_tenant_database_alias, get_tenant_model

from ..compat import internals
from ..errors import BadArguments
from ..runtime.current import running
from ..runtime.scopes import Scopes, T


def _connection() -> Any:
    return connections[get_tenant_database_alias()]


class Schemas(Scopes):
    header = "_schema_name"  # The one that tenant-schemas-celery reads and writes.

    def __init__(self) -> None:
        super().__init__(lambda: _connection().schema_name)

    def current(self) -> str | None:
        # Django gives an event loop a connection of its own, which the middleware has never seen.
        if asyncio._get_running_loop() and not running.get() and not self._ask():
            raise BadArguments(
                "Async code cannot see the tenant's schema. Use adelay() or sync_to_async(), or pass scope=."
            )
        return super().current()

    def of(self, options: Mapping[str, Any]) -> str | None:
        schema = (options.get("headers") or {}).get(self.header)
        return super().of({"scope": schema, **options} if schema else options)

    def named(self, name: object) -> str | None:
        return super().named(None if name == get_public_schema_name() else name)

    def headers(self, scope: str | None) -> dict[str, str]:
        return super().headers(get_public_schema_name() if scope == "" else scope)

    @contextmanager
    def entered(self, scope: str | None) -> Iterator[None]:
        connection = _connection()
        before = connection.tenant, connection.include_public_schema
        try:
            if scope is not None and scope != self._ask():
                connection.set_schema_to_public()
                if scope:  # PostgreSQL would skip a schema that is gone, and the job would work on the public one.
                    connection.set_tenant(get_tenant_model().objects.get(schema_name=scope))
            with super().entered(scope):
                yield
        finally:
            if connection.tenant is not before[0]:
                connection.set_tenant(*before)

    async def awaited(self, scope: str | None, body: Awaitable[T]) -> T:
        """The body's queries get a thread of their own. By default all jobs share one, and so its schema."""
        async with ThreadSensitiveContext():
            queries = await sync_to_async(_connection)()
            before, is_new = queries.tenant, queries.connection is None
            try:
                if scope:
                    tenant = await get_tenant_model().objects.aget(schema_name=scope)
                    queries.set_tenant(tenant)
                    _connection().set_tenant(tenant)
                with super().entered(scope):
                    return await body
            finally:
                queries.set_tenant(before)
                if is_new:
                    await sync_to_async(queries.close)()

    def _carried(self) -> str | None:
        """Under tenant-schemas-celery a plain task runs in its schema, so the public one is its own choice."""
        return None if hasattr(internals.worker_task(), "get_tenant_databases") else super()._carried()
