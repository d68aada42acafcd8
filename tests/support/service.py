"""A FastAPI service and its jobs, which share a module-level asyncpg pool and httpx client."""

import asyncio
import os

import asyncpg
import httpx
from fastapi import FastAPI

from celery_idem import RetryPolicy, idempotent_task

from . import ledger
from .worker_app import app

app.set_default()
api = FastAPI()
http = httpx.AsyncClient(base_url=os.environ["SERVICE_URL"], trust_env=False, timeout=60)
_pool, _connecting = None, asyncio.Lock()


async def pool():
    global _pool
    async with _connecting:
        _pool = _pool or await asyncpg.create_pool(os.environ["SERVICE_DATABASE"], min_size=1, max_size=2)
    return _pool


@idempotent_task(bind=True, retry=RetryPolicy(attempts=1))
async def count(self, number):
    ledger.note("count", number)
    total, reply = await asyncio.gather(
        (await pool()).fetchval("SELECT $1::int * 2 FROM pg_sleep(0.02)", number), http.get(f"/echo/{number}")
    )
    return [total, reply.json(), *self.request.args]


@idempotent_task(soft_time_limit=1, retry=RetryPolicy(attempts=1))
async def stuck():
    try:
        await (await pool()).execute("SELECT pg_sleep(60)")
    finally:
        ledger.note("cleaned up", await (await pool()).fetchval("SELECT 1"))


@api.get("/echo/{number}")
async def echo(number: int):
    return await (await pool()).fetchval("SELECT $1::int", number)


@api.post("/def/{number}")
def from_def(number: int):
    return count.delay(number).get(60)


@api.post("/async/{number}")
async def from_async(number: int):
    return await (await count.adelay(number)).aget(60)


@api.post("/def-direct/{number}")
def directly_from_def(number: int):
    return count(number)


@api.post("/async-direct/{number}")
async def directly_from_async(number: int):
    return await count(number)


@api.post("/stuck")
async def get_stuck():
    return type(await (await stuck.adelay()).aget(60, propagate=False)).__name__
