"""The tasks that programs send, and how a shape becomes a signature. Each body hands over to the player."""

import celery

from celery_idem import PER_CALL, Limit, RetryPolicy, chain, chord, group, idempotent_task, step

from .language import BRIEF_TTL, MINUTE, Call

players = []


class Spoiled(Exception):
    pass


def declare(task, method="work", **options):
    def body(self, *given, name):
        return getattr(players[-1], method)(self, name, given)

    return idempotent_task(name=f"programs.{task}", bind=True, **{"retry": RetryPolicy(attempts=1), **options})(body)


TASKS = {
    "once": declare("once", key="name"),
    "derived": declare("derived"),
    "sync": declare("sync", key="name", ttl=0),
    "each": declare("each", key=PER_CALL),
    "fragile": declare("fragile", key="name", on_crash="fail"),
    "limited": declare("limited", key="name", limit=Limit(concurrency=1)),
    "rated": declare("rated", key="name", limit=Limit(rate="1/m", per="name")),
    "ordered": declare("ordered", key="name", limit=Limit(ordered=True, name="line")),
    "brief": declare("brief", key="name", ttl=BRIEF_TTL),
    "patient": declare("patient", key="name", retry=RetryPolicy(attempts=2, wait=2 * MINUTE)),
    "refund": declare("refund", "refund"),
    "refund_ordered": declare("refund_ordered", "refund", limit=Limit(ordered=True, name="line")),
    "hook": declare("hook", "callback"),
    "hook_each": declare("hook_each", "callback", key=PER_CALL),
}


def callbacks(flow):
    events = ("on_failure", "on_complete", "on_success") if flow.kind == "batch" else ("on_failure",)
    return {event: TASKS[flow.hook].s(name=event) for event in events if flow.hook}


def build(shape):
    if isinstance(shape, Call):
        task, name = TASKS[shape.work.task], shape.work.name
        options = {option: value for option in ("countdown", "expires") if (value := getattr(shape, option))}
        signature = (task.s if shape.takes else task.si)(name=name).set(**options)
        refund = TASKS["refund_ordered" if shape.work.task == "ordered" else "refund"]
        return step(signature, undo=getattr(refund, shape.undo)(name=name)) if shape.undo else signature
    members = [build(member) for member in shape.members]
    if shape.native:
        return getattr(celery, shape.kind)(*members)
    flow = {"chain": chain, "group": group, "chord": chord}[shape.kind](*members, **callbacks(shape))
    options = {"countdown": shape.countdown, "idempotency_key": shape.key}
    return flow.set(**{option: value for option, value in options.items() if value})
