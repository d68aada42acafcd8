"""Tasks that run unchanged on both releases. Each call has a label, which starts with the name of its scene."""

from celery import shared_task

from celery_idem import PER_CALL, Batch, Limit, RetryPolicy, Snooze, chain, current_job, idempotent_task

HOUR = 3600
ONCE = RetryPolicy(attempts=1)
HOURLY = RetryPolicy(attempts=3, wait=lambda error, attempt: HOUR)

ran = []  # The label, attempt, idempotency key and other arguments of each body.
broken, slow = set(), set()  # The labels that raise, and those that put themselves off.


def body(label, *given):
    if label in slow:
        raise Snooze(HOUR)
    job = current_job()
    ran.append([label, job.attempt, job.idempotency_key, *given])
    if label in broken:
        raise ValueError(f"{label} is broken")
    return f"{label} done"


def task(name, retry=ONCE, **options):
    """A task that only notes its calls."""

    def run(label, extra=None):
        return body(label, extra)

    return idempotent_task(name=f"upgrade.{name}", retry=retry, **options)(run)


work, paused = task("work"), task("paused")
flaky = task("flaky", HOURLY)
declined = task("declined", RetryPolicy(attempts=3, wait=lambda error, attempt: HOUR, no_effect=True))
fragile = task("fragile", on_crash="fail")
refresh = task("refresh", ttl=0)
brief = task("brief", ttl=60)
for_ever = task("for_ever", ttl=None)
each_call = task("each_call", key=PER_CALL)
by_label = task("by_label", key="label", serializer="pickle")
one_at_a_time = task("one_at_a_time", limit=Limit(concurrency=1))
hourly = task("hourly", limit=Limit(rate="1/h"))


@idempotent_task(name="upgrade.follow", retry=ONCE)
def follow(previous, label):
    return body(label, previous)


@idempotent_task(name="upgrade.report", retry=ONCE)
def report(status, label):
    return body(label, {name: status[name] for name in ("total", "succeeded", "failed", "cancelled")})


@idempotent_task(name="upgrade.echo", retry=ONCE, key="label")
def echo(label, value):
    body(label, value)
    return value


@idempotent_task(name="upgrade.parent", retry=HOURLY)
def parent(label):
    for _ in range(2):
        each_call.delay(f"{label}/child")
    chain(each_call.si(f"{label}/first"), refresh.si(f"{label}/second")).delay()
    return body(label)


@idempotent_task(name="upgrade.poll", retry=ONCE)
def poll(label):
    """Sends its own key again, for as long as it is broken."""
    if label in broken:
        poll.apply_async([label], countdown=HOUR)
    return body(f"{label}/poll")


@idempotent_task(name="upgrade.producer", retry=HOURLY)
def producer(label):
    with Batch(on_success=report.s(f"{label}/success")) as batch:
        batch.add(each_call.si(f"{label}/{number}") for number in range(2))
        result = body(label)
        batch.add(each_call.si(f"{label}/2"))
    return result


@idempotent_task(name="upgrade.replaced", bind=True, retry=ONCE)
def replaced(self, label, by_plain=False):
    body(label)
    if by_plain:
        raise self.replace(plain.si(None, f"{label}/plain").set(countdown=HOUR))
    raise self.replace(work.si(f"{label}/1") | follow.s(f"{label}/2"))


@shared_task(name="upgrade.plain")
def plain(previous, label):
    ran.append([label, 1, None, previous])
    return f"{label} done"
