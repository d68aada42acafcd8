"""Renews the leases that this process holds, and in a prefork parent those of its children."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from weakref import WeakValueDictionary

from .background import Background, log
from .clock import Clock
from .errors import StoreUnavailable
from .keys import nonce
from .record import SECOND
from .stores import Store

RETRY = 0.25


class Lease:
    """A token is renewed for as long as its Lease is referred to and not released."""

    def __init__(self) -> None:
        self.token = nonce()
        self.since = monotonic()


class Leases(Background):
    def __init__(self, store: Store, clock: Clock, seconds: float) -> None:
        self._store, self._clock, self._seconds = store, clock, seconds
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self._failing = False
        self._held: WeakValueDictionary[str, Lease] = WeakValueDictionary()

    def keep(self, token: str = "") -> Lease:
        lease = Lease()
        lease.token = token or lease.token
        self.start()
        with self._lock:
            self._held[lease.token] = lease
        return lease

    def release(self, lease: Lease) -> None:
        with self._lock:
            self._held.pop(lease.token, None)

    @contextmanager
    def hold(self, token: str = "") -> Iterator[str]:
        lease = self.keep(token)
        try:
            yield lease.token
        finally:
            self.release(lease)

    def until(self) -> int:
        return self._clock.now() + round(self._seconds * SECOND)

    def work(self) -> float:
        # Every quarter lease; most runs are over before they are old enough to need it.
        with self._lock:
            tokens = [lease.token for lease in self._held.values() if monotonic() - lease.since > self._seconds / 20]
        try:
            if tokens:
                self._store.renew(tokens, self.until())
        except StoreUnavailable as error:
            if not self._failing:
                log.warning("Cannot renew leases, and will keep trying: %s", error)
            self._failing = True
            self._clock.doubt()
            return RETRY
        self._failing = False
        return self._seconds / 4
