"""Tasks that repeat their passwords, for both releases."""

from celery_idem import Batch, RetryPolicy, chain, group, idempotent_task

ONCE = RetryPolicy(attempts=1)


@idempotent_task(name="upgrade.sign_in", key="user", retry=ONCE)
def sign_in(user, password):
    raise PermissionError(f"{user} cannot sign in with {password}")


@idempotent_task(name="upgrade.pass_on")
def pass_on(password):
    return password


@idempotent_task(name="upgrade.choke", retry=ONCE)
def choke(value):
    raise ValueError(f"cannot use {value}")


def happen(idem):
    sign_in.delay("resent", "hunter2-old")
    chain(group(sign_in.si("nested", "hunter2-nested"))).delay()
    forgotten = chain(sign_in.si("forgotten", "hunter2-forgotten")).delay()
    chain(pass_on.si("hunter2-handed"), choke.s()).delay()
    with Batch() as batch:
        batch.add(sign_in.si("member", "hunter2-member"))
    idem.drain()
    sign_in.delay("resent", "hunter2-new")
    idem.drain()
    next(forgotten.members()).forget()
    next(batch.job.members()).forget()
