"""A child that was forked in C, as uWSGI's are, gets connections and threads of its own."""

import pytest

from ..support import ledger

MASTER = """
import ctypes, os, threading, time
from celery_idem.runtime.engine import Engine
from tests.support.tasks import echo, ledger

def serve(number):
    for call in range(40):
        assert echo(f"{number}.{call}") == f"{number}.{call}"
    assert not Engine.of(app).store.resends
    echo.apply_async([number], queue=f"child{number}")
    with app.connection_for_write() as broker:
        ledger.until(lambda: broker.default_channel._size(f"child{number}"), 10)
    ledger.write("threads", sorted(thread.name for thread in set(threading.enumerate()) - inherited))

echo("master")
echo.delay("master, later")
Engine.of(app).waker.flush()
inherited, children = set(threading.enumerate()), []
for number in range(3):
    time.sleep(0.01)  # Hands over the GIL. A child would wait for ever on a thread that had asked for it.
    if not (pid := ctypes.PyDLL(None).fork()):
        try:
            serve(number)
        except BaseException as error:
            ledger.write("error", repr(error))
        os._exit(0)
    children.append(pid)
for pid in children:
    os.waitpid(pid, 0)
assert echo.delay("master").duplicate and not Engine.of(app).store.resends
"""


@pytest.mark.stores("redis", "postgres", "mariadb")
def test_children_of_a_fork_that_ran_no_hooks_share_nothing_with_the_master(site):
    site.configure({"lease": 60})
    master = site.python(MASTER)
    assert master.wait(60) == 0, master.output()
    assert ledger.values("error") == []
    assert ledger.values("threads") == [["Leases", "Waker"]] * 3
