"""Tells a worker's slices that it is shutting down, so that no job begins and those with a cursor leave."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any

from celery import bootsteps, signals

from ..compat import workers
from ..runtime import checkpoints

# SIGURG reaches spawned children as well as forked ones, and a process without a handler ignores it.
HAS_SIGURG = hasattr(signal, "SIGURG")


class ShutdownNotice(bootsteps.StartStopStep):  # type: ignore[misc]
    label = "celery-idem shutdown notice"
    requires = ("celery.worker.components:Pool",)

    def create(self, worker: Any) -> None:
        checkpoints.worker.stopping = False
        self._worker = worker
        signals.worker_shutting_down.connect(self._on_signal)
        workers.before_cold_shutdown(worker, self._on_signal)

    def _on_signal(self, **_: Any) -> None:
        """Celery calls `close` later: on the solo pool, only once the running job has ended."""
        self.close(self._worker)

    def close(self, worker: Any) -> None:
        checkpoints.worker.stopping = True
        for child in workers.children(worker.pool) if HAS_SIGURG else ():
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGURG)


@signals.worker_process_init.connect  # type: ignore[untyped-decorator]
def _listen(**_: Any) -> None:
    if HAS_SIGURG and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGURG, lambda *_: setattr(checkpoints.worker, "stopping", True))
        signal.siginterrupt(signal.SIGURG, False)
