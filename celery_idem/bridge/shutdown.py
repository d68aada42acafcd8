"""Tells the jobs of a worker that it has begun a warm shutdown, so that those with a cursor hand themselves back."""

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

    def _on_signal(self, **_: Any) -> None:
        """The solo pool does not come to `close` while its job runs."""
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
