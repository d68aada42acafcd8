"""Keeps a fork from falling into the work of the library's threads.

A lock that a thread holds at that moment, in kombu or any other package, would stay taken in the child for ever.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

Hook = Callable[[], None]
LONGEST = 2  # Seconds. Work that takes longer is waiting for a server, and must not hold up a worker's pool.

_change = threading.Condition()
_began: dict[int, float] = {}  # When each of the library's threads that is at work began, by its id.
_forking: set[int] = set()  # The threads that wait to fork.
_hooks: list[tuple[Hook, Hook, Hook]] = []
_pid = os.getpid()
_noticing: dict[int, threading.Lock] = {}  # By process, so that no child inherits a lock that is taken.


def _nothing() -> None:
    pass


def notice() -> None:
    """Call this before using a lock, thread or connection. uWSGI forks in C, which runs none of Python's hooks."""
    if (pid := os.getpid()) != _pid:
        with _noticing.setdefault(pid, threading.Lock()):
            if pid != _pid:
                _in_child()


@contextmanager
def held_off() -> Iterator[None]:
    """A fork waits for this block to end, for `LONGEST` seconds at most."""
    notice()
    with _change:
        # Once all threads are quiet, a waiting fork goes first. Otherwise a busy thread could keep it out each time.
        _change.wait_for(lambda: _began or not _forking)
        _began[threading.get_ident()] = monotonic()
    try:
        yield
    finally:
        with _change:
            _began.pop(threading.get_ident(), None)
            _change.notify_all()


def is_own_thread() -> bool:
    """Whether one of the library's threads is asking, in the course of its work."""
    return threading.get_ident() in _began


def on_fork(before: Hook = _nothing, in_parent: Hook = _nothing, in_child: Hook = _nothing) -> None:
    """Register hooks. `before` is called once the threads are quiet, so it may take a lock that they need."""
    _hooks.append((before, in_parent, in_child))


def _before() -> None:
    notice()
    _change.acquire()
    me = threading.get_ident()
    for thread, began in list(_began.items()):
        if thread == me or began + LONGEST <= monotonic():
            del _began[thread]
    try:
        _forking.add(me)
        _change.wait_for(lambda: not _began, max(_began.values(), default=0) + LONGEST - monotonic())
    finally:
        _forking.discard(me)
        _change.notify_all()
    for hook, _, _ in _hooks:
        hook()


def _in_parent() -> None:
    _change.release()
    for _, hook, _ in _hooks:
        hook()


def _in_child() -> None:
    global _change, _pid
    _change = threading.Condition()
    _began.clear()
    _forking.clear()
    for _, _, hook in _hooks:
        hook()
    _pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
