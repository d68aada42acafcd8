"""Once everything has expired and been pruned, a store is empty again."""

import pytest
import redis
from django.db import connections

from celery_idem import Batch, chain, group

from ..conftest import SQL
from ..support import servers
from ..support.tasks import add, broken, callback, echo, flaky


@pytest.mark.stores("redis", *SQL)
def test_pruning_leaves_nothing_behind(local, site):
    long = "x" * 3_000_000
    chain(echo.si(long), group(add.s("y"), flaky.si("once", 1))).delay()
    chain(echo.si(long + "z"), group(echo.s())).delay()  # Its refused member refers to the long result.
    chain(echo.si(number) for number in range(60)).delay()
    chain(broken.si("step"), echo.s()).delay()
    echo.apply_async(["revoked"], countdown=5).revoke()
    with Batch("batch", on_complete=callback.s()) as batch:
        batch.add([broken.si("member"), echo.si("member")])
    local.crash(echo)
    for days in (0, 1, *[200] * 6):  # A member outlasts its flow, and a result those who refer to it.
        local.advance(days * 86400)
        local.drain()

    if site.store == "redis":
        with redis.Redis.from_url(servers.URLS["redis"]) as client:
            assert list(client.scan_iter(f"{{{site.name}}}/*", 5000)) == []
    else:
        with connections[site.alias].cursor() as cursor:
            cursor.execute("SELECT id FROM celery_idem_jobs UNION ALL SELECT name FROM celery_idem_parts")
            assert not cursor.fetchall()
