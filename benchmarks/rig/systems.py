"""The same tasks in each system, with each peer's fastest settings. A body only marks its job as run."""

import json
import mmap
import os
import threading
import time
from pathlib import Path

SETUP = json.loads(os.environ["BENCH"])
SYSTEM, REDIS, DATABASE = SETUP["system"], SETUP["redis"], SETUP["database"]
JOBS = 2**22
STEPS = 5

with open(Path(SETUP["folder"]) / "effects", "r+b") as file:
    runs = mmap.mmap(file.fileno(), 0)  # A byte for each job counts its runs; the times of the effects follow.
times = memoryview(runs)[JOBS : 9 * JOBS].cast("d")


def effect(order_id, seconds=0, payload=None):
    if seconds:
        time.sleep(seconds)
    times[order_id] = time.monotonic()
    runs[order_id] += 1


def dbos():
    from dbos import DBOS

    url = "postgresql://{USER}:{PASSWORD}@{HOST}:{PORT}/{NAME}".format(**DATABASE)
    config = {"name": "bench", "system_database_url": url, "application_version": "1", "log_level": "ERROR"}
    DBOS(config={**config, "executor_id": str(os.getpid())})
    step = DBOS.step()(effect)

    @DBOS.workflow()
    def job(number):
        effect(number)

    @DBOS.workflow()
    def steps(first):
        for number in range(first, first + STEPS):
            step(number)

    if __name__ != "__main__":
        DBOS.listen_queues([])
    DBOS.launch()
    # It has threads where Celery has processes, and polls. A cap of two jobs at once would starve it.
    return DBOS.register_queue("jobs", polling_interval_sec=0.05), job, steps


def dramatiq():
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker
    from dramatiq.middleware import GroupCallbacks
    from dramatiq.rate_limits.backends import RedisBackend

    dramatiq.set_broker(broker := RedisBroker(url=REDIS))
    broker.add_middleware(GroupCallbacks(RedisBackend(url=f"{REDIS}/1")))
    return dramatiq.actor(effect), [dramatiq.actor(effect, actor_name=f"step{number}") for number in range(STEPS)]


def celery():
    from celery import Celery
    from kombu import Queue

    broker = SETUP["rabbitmq"] if SETUP["broker"] == "rabbitmq" else SETUP.get("redis_broker", REDIS)
    app = Celery("bench", broker=broker)
    queues = [f"{Path(SETUP['folder']).name}.{name}" for name in ("default", "critical", "low")]
    app.conf.task_queues = [Queue(name, routing_key=name) for name in queues]
    app.conf.task_default_queue = queues[0]
    if DATABASE:
        import django

        django.setup()
    if SYSTEM == "idem":
        app.conf.idem = {"store": f"{REDIS}/1" if SETUP["store"] == "redis" else "django"}
        return app, queues
    app.conf.update(worker_prefetch_multiplier=32, CELERY_DB_REUSE_MAX=10**9)
    if SYSTEM == "results":
        app.conf.result_backend = f"{REDIS}/1" if SETUP["store"] == "redis" else "django-db"
    else:
        app.conf.task_ignore_result = True
        app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": f"{REDIS}/1"}}
    return app, queues


def task(name, queue=0, **options):
    body = effect
    if SYSTEM == "idem":
        from celery_idem import IdempotentTask

        options["base"] = IdempotentTask
    elif SYSTEM == "once":
        from celery_once import QueueOnce

        options = {"base": QueueOnce}
    elif SYSTEM == "powertools":
        from aws_lambda_powertools.utilities.idempotency import idempotent_function
        from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer

        store = CachePersistenceLayer(url=f"{REDIS}/1")
        guarded = idempotent_function(lambda call: effect(*call), data_keyword_argument="call", persistence_store=store)

        def body(number, seconds=0, payload=None):
            guarded(call=[number, seconds])

    ROUTES[name] = {"queue": QUEUES[queue]}
    return app.task(body, name=name, shared=False, **options)


if SYSTEM == "dbos":
    queue, job, steps = dbos()
    if __name__ == "__main__":
        threading.Event().wait()
elif SYSTEM == "dramatiq":
    job, steps = dramatiq()
else:
    app, QUEUES = celery()
    ROUTES = app.conf.task_routes = {}
    job, other, critical = task("job"), task("other"), task("critical", 1)
    if SYSTEM in ("idem", "results"):
        steps = [task(f"step{number}") for number in range(STEPS)]
        order = [task(f"order{number}", queue) for number, queue in enumerate((1, 1, 0, 2, 2))]
        mix = [task(f"mix{number}", number % 3) for number in range(50)]
    if SYSTEM == "idem":
        from celery_idem import Limit, sleep, workflow

        limited = task("limited", limit=Limit(rate="1/h"))
        loose = task("loose", limit=Limit(concurrency=10_000))
        tight = task("tight", limit=Limit(concurrency=max(1, SETUP["slots"] // 2)))
        plain = app.task(effect, name="plain", shared=False, ignore_result=True)
        atomic = task("atomic", atomic=SETUP["store"] != "redis")

        @workflow(name="row")
        def row(first, count=STEPS):
            for number in range(count):
                steps[number % STEPS](first + number)

        @workflow(name="sleeper")
        def sleeper(number):
            sleep(30 * 86400)
