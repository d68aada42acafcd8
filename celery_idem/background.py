"""A daemon thread that belongs to one process."""

import atexit
import logging
import threading
from abc import ABC, abstractmethod
from weakref import WeakSet

from . import forks

log = logging.getLogger("celery_idem")
_ALL: "WeakSet[Background]" = WeakSet()


class Background(ABC):
    """Calls `work` again and again, from first use on. A forked child starts with a clean slate."""

    def __init__(self) -> None:
        _ALL.add(self)
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # Celery ends messages inside a signal handler.
        self._alarm = threading.Event()
        self._thread: threading.Thread | None = None
        self._stopped = False

    @abstractmethod
    def work(self) -> float | None:
        """Returns the seconds until the next call, or None to wait for `nudge`."""

    def start(self) -> None:
        if not self._thread:
            with self._lock:
                if not self._thread:
                    self._thread = threading.Thread(target=self._loop, name=type(self).__name__, daemon=True)
                    self._thread.start()

    def nudge(self) -> None:
        self.start()
        self._alarm.set()

    def flush(self) -> None:  # noqa: B027
        """Finish urgent work before the process ends."""

    def stop(self) -> None:
        self._stopped = True
        self._alarm.set()

    def _loop(self) -> None:
        while not self._stopped:
            self._alarm.clear()
            try:
                with forks.held_off():
                    wait = self.work()
            except Exception:
                log.exception("%s failed, and will try again", type(self).__name__)
                wait = 1
            self._alarm.wait(wait)


@atexit.register
def flush_all() -> None:
    for background in list(_ALL):
        background.flush()


def _reset_all() -> None:
    for background in list(_ALL):
        background.reset()


forks.on_fork(in_child=_reset_all)
