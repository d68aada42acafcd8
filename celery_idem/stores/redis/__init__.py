"""The Redis store. Its keys are described in layout.lua."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha1
from importlib.resources import files
from typing import Any

from hiredis import pack_command
from msgspec.msgpack import encode
from redis.exceptions import (
    ConnectionError,
    NoPermissionError,
    NoScriptError,
    RedisClusterException,
    RedisError,
    ResponseError,
    TimeoutError,
)

from ...errors import ConfigError, StoreRefused, StoreUnavailable
from ...model.rows import ZERO, Counts, Row
from .. import EVERY, UNLIMITED, Change, Part, Reply, Span, Store, Wakeups
from ..format1 import UNCONVERTED, OldStore, Stage
from .client import connect, parse
from .format1 import OldRedisStore


def _script(*names: str) -> tuple[str, str]:
    source = "".join(files(__name__).joinpath(f"{part}.lua").read_text() for part in ("layout", *names))
    return source, sha1(source.encode(), usedforsecurity=False).hexdigest()


_COMMIT, _LIMITED_COMMIT = _script("commit"), _script("limiting", "commit")
_RENEW, _WAKEUPS, _QUERIES = map(_script, ("renew", "wakeups", "queries"))
_FORMAT1 = _script("format1")
_REPAIR = _script("repair")
NO_LOG = (
    "The Redis store keeps no append-only log, so a restart loses the latest jobs and forgets that others have run. "
    "Set appendonly yes."
)
REFUSED = 2
LARGE = 2**20  # No server can be set to take less than this in one request.
log = logging.getLogger("celery_idem")


class RedisStore(Store):
    def __init__(self, url: str, prefix: str) -> None:
        self._url, self._is_cluster = url, parse(url)[0] == "cluster"
        # Neither key exists. Naming two makes a Cluster refuse while the slot is split between nodes, instead of
        # running the script on half of it.
        self._keys = (f"{{{prefix}}}/".encode(), f"{{{prefix}}}/-".encode())
        self._pid = 0
        self._idle: list[Any] = []

    @property
    def _client(self) -> Any:
        # A forked child starts afresh: another thread of its parent may have held the old client's locks.
        if self._pid != os.getpid():
            self._own_client, self._idle = connect(self._url), []
            self._pid = os.getpid()
        return self._own_client

    def _execute(self, *command: Any) -> Any:
        client = self._client
        if self._is_cluster:
            return client.execute_command(*command)
        # Going through the client and its pool for each request would take as long as the request.
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = client.connection_pool.get_connection()
        try:
            connection.send_packed_command([pack_command(command)])
            return connection.read_response()
        except BaseException:
            connection.disconnect()
            raise
        finally:
            self._idle.append(connection)

    def _ask(self, request: Callable[..., Any], *args: Any) -> Any:
        """Send a request, and once more on a new connection: the old one may be stale, or lead to a replica."""
        try:
            try:
                return request(*args)
            except TimeoutError:
                raise
            except (RedisError, RedisClusterException):
                self.resends += 1
                self.close()
                return request(*args)
        except (RedisError, RedisClusterException) as error:
            # Most of Redis's errors pass, as when it is full, loading or a replica. These two never do.
            if "WRONGTYPE" in str(error) or "Protocol error: invalid bulk length" in str(error):
                raise StoreRefused(f"The Redis store refuses it: {error}") from error
            raise StoreUnavailable(f"The Redis store is not available: {error}") from error

    def _evaluate(self, script: tuple[str, str], packed: bytes) -> Any:
        try:
            return self._execute("EVALSHA", script[1], b"2", *self._keys, packed)
        except NoScriptError:
            return self._execute("EVAL", script[0], b"2", *self._keys, packed)

    def _run(self, script: tuple[str, str], *args: Any) -> Any:
        return self._ask(self._evaluate, script, encode(args))

    def _send_commit(self, script: tuple[str, str], packed: bytes) -> Any:
        """Redis hangs up on a request that is too long, which looks like an outage but for its answers in between."""
        for _ in range(3):
            try:
                return self._ask(self._evaluate, script, packed)
            except StoreUnavailable as error:
                if len(packed) < LARGE or not isinstance(error.__cause__, ConnectionError):
                    raise
            self.time()
        raise StoreRefused(
            f"The Redis store hangs up on its {len(packed):,} bytes. "
            "Raise proto-max-bulk-len and client-query-buffer-limit."
        )

    def commit(self, change: Change) -> Reply:
        applied, *rest = self._send_commit(_LIMITED_COMMIT if change.limiters else _COMMIT, encode(change))
        if applied == REFUSED:
            return Reply(conflicts={}, refusal=rest[0].decode())
        if not applied:
            return Reply(conflicts={text.partition(b"\n")[0].decode(): _row(text) for text in rest})
        reply = Reply(drained=[id.decode() for id in rest[2:]], claimed=_row(rest[0]) if rest[0] else None)
        if change.limiters:
            reply.woken = [(id.decode(), index.decode()) for id, index in rest[1][0]]
            reply.reminders = [(id.decode(), due) for id, due in rest[1][1]]
        return reply

    def renew(self, tokens: Sequence[str], until: int) -> None:
        self._run(_RENEW, tokens, until)

    def wakeups(self, news: Sequence[Wakeups], cap: int) -> list[Wakeups]:
        replies = self._run(_WAKEUPS, news, cap)
        return [Wakeups(new.index, new.unless, *reply) for new, reply in zip(news, replies, strict=True)]

    def time(self) -> int:
        return int(self._run(_QUERIES, "time"))

    def read(self, ids: Sequence[str]) -> dict[str, Row]:
        return {row.id: row for row in _rows(self._run(_QUERIES, "read", ids))}

    def holders(self, keys: Sequence[str]) -> list[Row]:
        return _rows(self._run(_QUERIES, "holders", keys))

    def held(self, token: str) -> list[Row]:
        return _rows(self._run(_QUERIES, "held", token))

    def indexes(self, spans: Sequence[Span] = EVERY, limit: int = UNLIMITED) -> dict[str, int]:
        return {index.decode(): due for index, due in self._run(_QUERIES, "indexes", spans, limit)}

    def page(self, index: str, start: tuple[int, str], end: int, limit: int) -> list[Row]:
        return _rows(self._run(_QUERIES, "page", index, start, end, limit))

    def sift(
        self, index: str, start: tuple[int, str], end: int, limit: int, needles: Sequence[str]
    ) -> tuple[list[Row], tuple[int, str] | None]:
        rows, last = self._run(_QUERIES, "sift", index, start, end, limit, needles)
        return _rows(rows), (last[0], last[1].decode()) if last else None

    def count(self, spans: Sequence[tuple[str, int, int]], cap: int | None = None) -> list[int]:
        return list(self._run(_QUERIES, "count", spans))

    def parts(self, owner: str, names: Sequence[str]) -> dict[str, Part]:
        return {part.name: part for part in _parts(owner, self._run(_QUERIES, "parts", owner, names))}

    def tagged(self, owner: str, tag: str, after: int, limit: int) -> list[Part]:
        return _parts(owner, self._run(_QUERIES, "tagged", owner, tag, after, limit))

    def verify(self) -> None:
        for node in self._info("memory"):
            if node.get("maxmemory") and node.get("maxmemory_policy", "").startswith("allkeys"):
                raise ConfigError(
                    f"The Redis store has maxmemory-policy {node['maxmemory_policy']}, so it may evict keys and "
                    "run jobs twice. Set maxmemory-policy to noeviction, or use another server."
                )
        if self.format1().stage() is not Stage.DONE:
            raise ConfigError(UNCONVERTED)

    def format1(self) -> OldStore:
        return OldRedisStore(partial(self._run, _FORMAT1))

    def warnings(self) -> list[str]:
        return [NO_LOG] if any(node.get("aof_enabled") == 0 for node in self._info("persistence")) else []

    def _info(self, section: str) -> list[dict[str, Any]]:
        """For each node. Managed services leave fields out, or forbid the command."""

        def ask() -> Any:
            try:
                return self._client.info(section)
            except ResponseError as error:
                if isinstance(error, NoPermissionError) or "unknown command" in str(error).lower():
                    return {}
                raise

        info = self._ask(ask)
        return list(info.values()) if all(isinstance(node, dict) for node in info.values()) else [info]

    def repair(self, now: int, until: int) -> None:
        if mended := self._run(_REPAIR, now, until):
            log.warning("Put %d rows back into their index, which a torn Redis log had left them out of", mended)

    def close(self) -> None:
        if self._pid == os.getpid() and not self._is_cluster:
            with suppress(IndexError):
                while True:
                    self._client.connection_pool.release(self._idle.pop())
            self._client.connection_pool.disconnect(inuse_connections=False)


def _row(text: bytes) -> Row | None:
    if b"\n" not in text:
        return None
    id, due, version, index, token, counts, key, started, data = text.decode(errors="replace").split("\n", 8)
    tally = Counts(*map(int, counts.split(","))) if counts else ZERO
    return Row(id, version, index, int(float(due)), token, tally, data, key, int(started or 0))


def _rows(texts: Iterable[bytes]) -> list[Row]:
    return [row for row in map(_row, texts) if row]


def _parts(owner: str, texts: Iterable[bytes]) -> list[Part]:
    lines = (text.decode(errors="replace").split("\n", 3) for text in texts)
    return [Part(owner, name, tag, int(position), data) for name, tag, position, data in lines]
