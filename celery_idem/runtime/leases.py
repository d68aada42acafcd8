"""Renews the leases that this process holds, and in a prefork parent those of its children."""

import os
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from weakref import WeakValueDictionary

from ..errors import StoreRefused, StoreUnavailable
from ..model.keys import nonce
from ..model.rows import SECOND
from ..stores import Store
from .background import Background, log
from .clock import Clock

RETRY = 0.25  # Seconds until a renewal that has failed is tried again.


class Lease:
    """A token is renewed for as long as its Lease is referred to and not released. A `with` block gives the token."""

    def __init__(self, token: str, release: Callable[[str], None], child: int) -> None:
        self.token, self._release, self.child, self.since = token, release, child, monotonic()

    def __enter__(self) -> str:
        return self.token

    def __exit__(self, *error: object) -> None:
        self.release()

    def release(self) -> None:
        self._release(self.token)


class Leases(Background):
    """If only renewals fail, for lack of a permission say, `ask_for_grace` keeps the jobs from being run twice."""

    def __init__(self, store: Store, clock: Clock, seconds: float, ask_for_grace: Callable[[], None]) -> None:
        self._store, self._clock, self._seconds, self._ask_for_grace = store, clock, seconds, ask_for_grace
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self._failing = False
        self._held: WeakValueDictionary[str, Lease] = WeakValueDictionary()

    def hold(self, token: str = "", child: int = 0) -> Lease:
        """A `child`'s lease is renewed only while it lives. Its pool would not see it die while the broker is away."""
        lease = Lease(token or nonce(), self._release, child)
        self.start()
        with self._lock:
            self._held[lease.token] = lease
        return lease

    def _release(self, token: str) -> None:
        with self._lock:
            self._held.pop(token, None)

    def until(self) -> int:
        return self._clock.now() + round(self._seconds * SECOND)

    def work(self) -> float:
        # Young leases are left out, so short jobs cost no renewal.
        with self._lock:
            old = [lease for lease in self._held.values() if monotonic() - lease.since > self._seconds / 20]
        tokens = [lease.token for lease in old if not lease.child or is_alive(lease.child)]
        try:
            if tokens:
                self._store.renew(tokens, self.until())
        except (StoreUnavailable, StoreRefused) as error:
            if not self._failing:
                log.warning("Cannot renew leases, and will keep trying: %s", error)
            else:
                with suppress(StoreUnavailable):  # In an outage, the sweepers give the same grace afterwards.
                    self._ask_for_grace()
                    log.error("The store takes commits but no renewals, so no lease is taken back: %s", error)
            self._failing = True
            self._clock.doubt()
            return RETRY
        self._failing = False
        return self._seconds / 4


def is_alive(child: int | None) -> bool:
    if not child:
        return False
    with suppress(AttributeError, OSError):  # To `os.kill`, a dead child is alive until its pool collects it.
        return not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    try:
        os.kill(child, 0)
    except OSError:
        return False
    return True
