"""What happens to the jobs of a process that is known to be gone, without waiting for their leases."""

import time

from celery.exceptions import TimeLimitExceeded

from ..machine import attempts, upkeep
from ..machine.transaction import Transaction
from ..model import codec
from ..model.records import load_run
from ..model.rows import Phase
from ..model.runs import Run, Task
from .engine import Engine
from .execution import judge
from .sweeper import may_reclaim

LAST_CHANCE = 1  # Seconds in which a live holder renews, if it was only cut off from the store.


def recover(engine: Engine, token: str, cause: BaseException | None, only: str = "") -> None:
    """End the leases of a token, or `only` that on one job. Without a cause, the jobs had not begun."""

    def decide(tx: Transaction) -> None:
        for found in held:
            job = attempts.holding(tx, found)
            if not job or only not in ("", job.id):
                continue
            if cause is None:
                attempts.give_back(tx, job)
            elif isinstance(cause, TimeLimitExceeded) and type(job) is Task:
                attempts.finish(tx, job, judge(engine.configs[job.task], job, cause))
            else:
                attempts.crash(tx, job, codec.dump_error(cause))

    if held := [load_run(row) for row in engine.store.held(token)]:
        engine.transact(decide, held)


def reclaim_for_caller(engine: Engine, job: Run) -> bool:
    """Take back a lapsed lease for a caller, who may have no sweeper. Returns whether to look at the job again."""
    if job.phase is not Phase.RUNNING or job.due > engine.clock.now():
        return False
    time.sleep(LAST_CHANCE)
    if may_reclaim(engine):
        engine.transact(lambda tx: upkeep.run_due(tx, job.id, job.due))
    return True
