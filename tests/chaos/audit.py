"""Holds the ledger against the promise."""

from collections import defaultdict
from math import inf

from ..support import ledger
from . import limits
from .plan import rate, shape, steps

FAULTS = (
    "accepted flows not finished",
    "rolled-back flows that ran",
    "runs after a recorded success",
    "jobs with two recorded successes",
    "repeats that no fault explains",
    "repeats under another key",
    "steps started early or on a stale result",
    "callbacks sent or recorded twice",
    "database effects not made exactly once",
    "starts beyond a concurrency",
    "starts beyond a rate",
    "starts out of order",
    "jobs or outbox entries left stuck",
    "unexpected errors in senders",
)
FIGURES = ("jobs", "repeats of an interrupted body", "bodies that a frozen process began late")


def audit(run, stored, reservations):
    """Returns each finding's cases. `stored` maps a job's id to the run that the store recorded, and its time."""
    found, jobs, when, hits = defaultdict(list), defaultdict(list), defaultdict(dict), defaultdict(list)
    for entry in ledger.read():
        if entry.what == "began":
            jobs[entry.flow, entry.name].append(entry)
        elif entry.what == "claimed":
            when["claimed"][entry.value] = entry.at
        elif entry.what == "hit":
            hits[entry.value].append(entry)
        else:
            when[entry.what][entry.value] = entry.time
    found["unexpected errors in senders"] = list(when["surprise"])
    for result, time in stored.values():
        when["recorded"].setdefault(
            result, max(time, when["ended"].get(result, 0))
        )  # Its process died too soon to say.

    def recorded(flow, name):
        return {each.value for each in jobs[flow, name] if each.value in when["recorded"]}

    def interrupted(each, by):
        """Whether a fault struck this run's process between the run's claim and the time `by`."""
        # A transaction dies with its connection, while any other run waits for the store.
        victims = [
            each.pid,
            each.group,
            *["store"] * ((each.name == "reserve" and run.store == "postgres") or run.plain),
        ]
        return any(hit.since < by and each.time < hit.time + 1 for who in victims for hit in hits[who])

    def check_job(flow, name, before):
        runs, winners, job = jobs[flow, name], recorded(flow, name), (flow, name)
        first_success = min((when["recorded"][each] for each in winners), default=inf)
        found["jobs"].append(job)
        if len(winners) > 1:
            found["jobs with two recorded successes"].append(job)
        if name == "callback" and (len(winners) > 1 or len({each.id for each in runs}) > 1):
            found["callbacks sent or recorded twice"].append(job)
        if len({each.key for each in runs}) > 1:
            found["repeats under another key"].append(job)
        for each in runs:
            if each.time > first_success:
                # No lease can stop a process that is frozen between its last look at the lease and the body.
                thawed = any(
                    hit.fault == "freeze" and hit.since < first_success < each.time < hit.time + 1
                    for hit in hits[each.group]
                )
                late = thawed and each.value not in winners
                found["bodies that a frozen process began late" if late else "runs after a recorded success"].append(
                    job
                )
            given = each.received if isinstance(each.received, list) else [each.received]
            early = any(all(when["ended"].get(r.value, inf) > each.time for r in jobs[flow, b]) for b in before)
            stale = any(isinstance(r, str) and r not in recorded(flow, b) for r, b in zip(given, before, strict=False))
            if early or (stale and not run.plain):  # Plain Celery sends the next step on before it records.
                found["steps started early or on a stale result"].append(job)
        tries = [each for each in runs if each.value not in when["raised"]]
        kept = max(tries, key=lambda each: (each.value in winners, each.time), default=None)
        for each in tries:
            if each is not kept:
                explained = interrupted(each, by=tries[-1].time)
                found["repeats of an interrupted body" if explained else "repeats that no fault explains"].append(job)

    for flow in range(run.flows):
        kind, how = shape(run, flow)
        plan = steps(flow, kind)
        if how == "rolled back":
            found["rolled-back flows that ran"] += [flow] * any(jobs[flow, name] for name in plan)
            continue
        if not all(any(each.value in when["ended"] for each in jobs[flow, name]) for name in plan):
            found["accepted flows not finished"].append(flow)
        if kind == "order" and run.store == "postgres" and reservations.get(flow) != 1:
            found["database effects not made exactly once"].append(flow)
        for name, before in plan.items():
            check_job(flow, name, before)

    def bodies(name):
        return [each for (_, its), runs in jobs.items() if its == name for each in runs]

    def spans(name):
        """The docs let a body go on beside others once its process has lost its lease."""
        ends = [(each, when["ended"].get(each.value) or when["raised"].get(each.value)) for each in bodies(name)]
        return [(each.flow, each.time, end) for each, end in ends if end and not interrupted(each, by=end)]

    if not run.plain:
        found["starts beyond a concurrency"] = limits.beyond_concurrency(spans("narrow"))
        paced = [(each.flow, when["claimed"].get(each.value, 0), each.time) for each in bodies("paced")]
        found["starts beyond a rate"] = limits.beyond_rate(paced, rate(run))
        ends = {each.flow: when["ended"][each.value] for each in bodies("ordered") if each.value in when["recorded"]}
        found["starts out of order"] = limits.out_of_order([(each.flow, each.time) for each in bodies("ordered")], ends)
    return found
