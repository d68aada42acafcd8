"""A daemon thread that belongs to one process."""

import atexit
import logging
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from weakref import WeakSet, ref

from . import forks

log = logging.getLogger("celery_idem")
_ALL: "WeakSet[Background]" = WeakSet()


class Background(ABC):
    """Calls `work` again and again, from first use until it is dropped. A forked child starts with a clean slate."""

    def __init__(self) -> None:
        _ALL.add(self)
        self.reset()

    def reset(self) -> None:
        self._own_lock = threading.RLock()  # Celery ends messages inside a signal handler.
        self._alarm: threading.Lock | None = None
        self._stopped = False

    @property
    def _lock(self) -> "threading.RLock":
        forks.notice()
        return self._own_lock

    @abstractmethod
    def work(self) -> float | None:
        """Returns the seconds until the next call, or None to wait for `nudge`."""

    def start(self) -> None:
        forks.notice()
        if not self._alarm:
            with self._lock:
                if not self._alarm:
                    self._start_thread()

    def _start_thread(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        owner = ref(self, lambda _: _ring(alarm))
        thread = threading.Thread(target=_loop, args=(owner, alarm), name=type(self).__name__, daemon=True)
        try:
            self._alarm = alarm
            thread.start()
        except RuntimeError:  # The process may have no more threads just now. The next use tries again.
            self._alarm = None
            raise

    def nudge(self) -> None:
        self.start()
        _ring(self._alarm)

    def flush(self) -> None:  # noqa: B027
        """Finish urgent work before the process ends."""

    def stop(self) -> None:
        self._stopped = True
        _ring(self._alarm)


def _ring(alarm: "threading.Lock | None") -> None:
    """An alarm is a bare lock, since `Event.set` is not safe here.

    A soft time limit could strike inside it and leave its lock taken. The garbage collector, which calls this too,
    could do so in a thread that holds that lock.
    """
    if alarm:
        with suppress(RuntimeError):  # It is ringing already.
            alarm.release()


def _loop(owner: "ref[Background]", alarm: threading.Lock) -> None:
    while (background := owner()) and not background._stopped:
        try:
            with forks.held_off():
                wait = background.work()
        except Exception:
            log.exception("%s failed, and will try again", type(background).__name__)
            wait = 1
        del background  # Or this thread would keep its app, and the app's connections, for ever.
        alarm.acquire(timeout=-1 if wait is None else wait)


@atexit.register
def flush_all() -> None:
    forks.notice()
    for background in list(_ALL):
        background.flush()


def _reset_all() -> None:
    for background in list(_ALL):
        background.reset()


forks.on_fork(in_child=_reset_all)
