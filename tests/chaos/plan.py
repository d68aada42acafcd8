"""What each flow of a chaos run consists of. Senders and the audit both derive it from the seed."""

from random import Random

QUEUES = ("celery", "critical", "hog")
MEMBERS = ("member0", "member1", "member2", "member3")
LIMITED = ("narrow", "paced", "ordered")
CONCURRENCY = 2
LINES = 4  # Even, so that one sender fills each line.


def shape(run, flow):
    """A flow's kind, and how it is sent."""
    # About one body that outlasts a lease is running at any time, and every fourth of them keeps the GIL.
    turn, rest = divmod(flow, max(2, round(run.flows / run.seconds * run.lease * 1.2)))
    if not rest:
        return "hog" if turn % 4 == 3 else "slow", "at once"
    random = Random(f"{run.seed} {flow}")
    kind = random.choices(("order", "batch", "quick", "order" if run.plain else "workflow"), (3, 1, 4, 2))[0]
    how = random.choices(("at once", "committed", "rolled back"), (65, 33, 2))[0]
    if kind == "quick" and random.random() < 0.5:
        # The outbox promises no order, so only what is sent at once can show one.
        kind = random.choice(LIMITED if how == "at once" else LIMITED[:-1])
    return kind, how


def rate(run):
    """Starts a second of the paced task: more than arrive, so that it binds only after a fault."""
    return max(3, round(run.flows / run.seconds / 5))


def steps(flow, kind):
    """Each step's name, with the steps that must succeed before it."""
    if kind == "batch":
        return {"fill": (), **dict.fromkeys(MEMBERS, ()), "callback": MEMBERS}
    if kind == "order":
        last = ("mail", "flaky" if flow % 10 == 0 else "audit")
        return {"charge": (), "reserve": ("charge",), **dict.fromkeys(last, ("reserve",)), "callback": last}
    if kind == "workflow":
        sides = ("mail", "flaky" if flow % 10 == 0 else "audit")
        return {"charge": (), "ship": ("charge",), **dict.fromkeys(sides, ("ship",)), "callback": sides}
    return {kind: (), "next": (kind,)}
