"""Turns a call into a `JobSpec`: its key, its stored arguments, its lane and its timing."""

import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from typing import TYPE_CHECKING, Any

from celery import Celery, signals
from celery.app.routes import MapRoute
from celery.exceptions import NotRegistered, SoftTimeLimitExceeded
from celery.utils.time import get_exponential_backoff_interval, maybe_iso8601, maybe_make_aware
from msgspec.structs import replace

from ..compat import internals, validation
from ..compat.overrides import with_app_headers
from ..conf import ROUTING, Settings
from ..errors import BadArguments, ConfigError, ResultUnavailable, to_seconds, to_wait
from ..model import codec
from ..model.headers import PROPERTIES, own
from ..model.keys import PER_CALL, as_id, canonical, chosen_key, digest, new_id, nonce, scoped, set_key
from ..model.limits import Limit, as_limits
from ..model.parameters import Parameters
from ..model.retry import RetryPolicy, as_policies
from ..model.rows import FOREVER, SECOND, Lane
from ..model.specs import DEFAULT_TTL, JobSpec, Kind, LimitSpec
from .guards import replaying

if TYPE_CHECKING:
    from .scopes import Scopes

BEAT = "celery_beat_task"
TICK = "celery_idem_tick"  # The entry of beat, and the occasion on which it was fired.
LONGEST_LANE = 500
_PLACEHOLDER = "\0result"
_AS_HEADERS = ("argsrepr", "kwargsrepr", "shadow", "ignore_result", "root_id", "parent_id", "stamped_headers")
_READ_HERE = (
    "task_id link link_error chain chord group_id group_index reply_to correlation_id countdown eta expires retries "
    "replaced_task_nesting headers serializer compression retry retry_policy add_to_parent idempotency_key scope "
    "delivery_mode delivery_tag delivery_info body_encoding application_headers content_type content_encoding"
)
_NO_PROPERTIES = {*_AS_HEADERS, *ROUTING, *_READ_HERE.split()}

# Gives a PER_CALL call its key, from a digest of the call.
Numbering = Callable[[str], str]


def always_new(call: str) -> str:
    return nonce()


class TaskConfig:
    """A task's options, checked and merged with the settings."""

    def __init__(self, task: Any, settings: Settings, scopes: "Scopes") -> None:
        self.task, self.name, self.kind, self._scopes = task, task.name, task.idem_kind, scopes
        name = self.name
        configured = settings.for_task(name)
        self.parameters = Parameters(name, task.run, task.key, task.typing)
        self.validate = None if task.key is PER_CALL else validation.validator(task.run)
        self.ttl = FOREVER if task.ttl is None else to_seconds(task.ttl, f"{name}: ttl")
        self.debounce = self.max_delay = 0.0
        if task.debounce is not None or task.max_delay is not None:
            self._set_debounce()
        if task.on_crash not in ("retry", "fail"):
            raise ConfigError(f'{name}: on_crash must be "retry" or "fail", not {task.on_crash!r}')
        self.fail_on_crash = task.on_crash == "fail"
        self.is_async = iscoroutinefunction(task.run)
        if isgeneratorfunction(task.run) or isasyncgenfunction(task.run):
            raise ConfigError(f"{name} is a generator, so it would succeed without running. Return a list instead.")
        if task.atomic and self.is_async:
            raise ConfigError(f"{name}: Django has no transactions for async code, so it cannot be atomic=True")
        if task.atomic and settings.store != "django":
            raise ConfigError(f"{name}: atomic=True needs CELERY_IDEM['store'] = \"django\"")
        self.policies = configured["retry"] if "retry" in configured else self._own_policies()
        self.limits = _limits_of(task, settings)
        if any(limit.name for limit in self.limits):
            tasks = filter(is_idempotent, list(task.app.tasks.values()))
            others = [limit for other in tasks for limit in _limits_of(other, settings)]
            self.limits = as_limits([limit.shared(others) for limit in self.limits], f"{name}: limit")
        for limit in self.limits:
            if isinstance(limit.per, str):
                self.parameters.require(limit.per, "Limit.per")
        self.routing = {key: configured.get(key, getattr(task, key, None)) for key in ROUTING}
        self._lane = ""
        self._inherits_priority = task.app.conf.task_inherit_parent_priority
        self.result_serializer = task.app.conf.result_serializer
        self._static = all(isinstance(route, MapRoute) for route in task.app.amqp.router.routes)

    def _set_debounce(self) -> None:
        task, name = self.task, self.name
        if task.key is PER_CALL or self.ttl not in (0, DEFAULT_TTL):
            raise ConfigError(f"{name}: debounce merges calls and runs after every change. Leave out ttl and PER_CALL.")
        self.ttl, self.debounce = 0, to_seconds(task.debounce, f"{name}: debounce", least=0.001)
        longest = 10 * self.debounce if task.max_delay is None else task.max_delay
        self.max_delay = to_seconds(longest, f"{name}: max_delay", least=self.debounce)

    def _own_policies(self) -> tuple[RetryPolicy, ...]:
        task = self.task
        if task.retry_policies is not None:
            return as_policies(task.retry_policies, f"{self.name}: retry")
        if not task.autoretry_for:
            return () if self.fail_on_crash else (RetryPolicy(),)

        # To Celery, None in `retry_kwargs` means the task's own value, not no limit.
        given = {name: value for name, value in task.retry_kwargs.items() if value is not None}

        def wait(error: BaseException, attempt: int) -> float:
            if not task.retry_backoff:
                return float(given.get("countdown", task.default_retry_delay))
            factor, most = int(max(1.0, float(task.retry_backoff))), int(task.retry_backoff_max)
            return float(get_exponential_backoff_interval(factor, attempt - 1, most, task.retry_jitter))

        retries = given.get("max_retries", task.max_retries)
        attempts = sys.maxsize if retries is None else retries + 1
        return RetryPolicy(tuple(task.dont_autoretry_for), 1), RetryPolicy(tuple(task.autoretry_for), attempts, wait)

    def spec(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Mapping[str, Any],
        number: Numbering,
        partial: bool = False,
    ) -> JobSpec:
        """The spec for a call. A partial one lacks its first argument, which `complete` adds."""
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping):
            raise BadArguments(f"{self.name}: args must be a list or tuple, and kwargs a dict")
        args, kwargs = internals.without_models(self.task, args, kwargs)
        args, kwargs = self.parameters.typed([_PLACEHOLDER, *args] if partial else args, kwargs)
        named = self.parameters.by_name(args, kwargs)
        serializer, names = options.get("serializer") or self.task.serializer, self.parameters.positional[: len(args)]
        text = codec.dumps((args[partial:], kwargs), serializer, f"The arguments of {self.name}")
        spec = JobSpec(kind=self.kind, args=text, names=names, ttl=self.ttl, fail_on_crash=self.fail_on_crash)
        spec.lane, spec.partial = self.lane(args[partial:], kwargs, options), partial
        spec.scope = self._scopes.of(options)
        if self.debounce:
            spec.delay, spec.max_delay = self.debounce, self.max_delay
        if options:
            set_timing(spec, options, self.task.app)
        if spec.expires_in is None and not spec.expires_at and self.task.expires is not None:
            set_timing(spec, {"expires": self.task.expires}, self.task.app)

        key, headers = self.task.key, options.get("headers") or {}
        # Whatever its key and `ttl`, a second beat's request repeats the first. A task may hand its headers on.
        if TICK in headers and headers[TICK]["task"] == self.name and not internals.worker_task():
            spec.id = self._tick_id(spec, named, headers)
        if "idempotency_key" in options:
            spec.key_text = "chosen" + chosen_key(options["idempotency_key"], self.name)
        elif key is PER_CALL or (not key and self.ttl and (not named or BEAT in headers)):
            call = spec.id or number(scoped(digest(self.name, self._spelled(named, spec)), spec.scope))
            spec.key_text = "call" + call
            spec.numbered = True
        if partial and callable(key) and not spec.key_text:
            set_key(spec, digest(self.name, "partial", self._spelled(named, spec)))
        else:
            self._identify(spec, named, args, kwargs)
        return spec

    def complete(self, step: JobSpec, result: Any, identity: str) -> JobSpec:
        """A partial spec with the key that it has for this first argument."""
        rest, kwargs = codec.loads(step.args, codec.accepted_by(self.task.app))
        args, kwargs = self.parameters.typed(*self.parameters.rebound(step.names, [result, *rest], kwargs))
        spec, named = replace(step, partial=False), self.parameters.by_name(args, kwargs)
        self._identify(spec, named, args, kwargs, identity)
        return spec

    def _tick_id(self, spec: JobSpec, named: Mapping[str, Any], headers: Any) -> str:
        """A scheduler may fire one entry once for each tenant. Arguments that each beat computes do not count."""
        call = "" if headers[TICK]["computed"] else self._spelled(named, spec)
        return as_id(scoped(digest(self.name, canonical([headers[TICK], own(headers)]), call), spec.scope))

    def _spelled(self, named: Mapping[str, Any], spec: JobSpec) -> str:
        try:
            return self.parameters.spelled(named)
        except BadArguments as error:
            if spec.key_text or self.task.key:  # With pickle, arguments that are not the key can be anything.
                return spec.args
            raise BadArguments(f"{self.name} needs a `key`, as its arguments cannot be compared: {error}") from None

    def _identify(
        self, spec: JobSpec, named: dict[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any], identity: str = ""
    ) -> None:
        """Give a spec its key and its limits. `identity` stands for the first argument."""
        plain = None
        if self.limits and not spec.partial:
            spec.limits = self.limits_for(args, kwargs, spec.scope)
        if not (spec.key_text or callable(self.task.key)):
            self.parameters.require_names(args)
        if self.validate and not (spec.partial or spec.numbered) and self._needs_models(spec, named):
            args, kwargs = self._validated(self.validate, args, kwargs)
            named, plain = validation.plain(self.parameters.by_name(args, kwargs)), validation.plain
        if identity:
            first = spec.names[0] if spec.names else "*"
            named[first] = {"__flow__": identity, "rest": args[1:] if first == "*" else []}
        if spec.key_text.startswith("chosen"):
            spec.fingerprint = digest(self._spelled(named, spec))
        if spec.key_text:
            key = spec.key_text
        elif self.task.key and self.task.key is not PER_CALL:
            key = "key" + self.parameters.own_key(named, args, kwargs, plain)
        else:
            key = "args" + self._spelled(named, spec)
        set_key(spec, digest(self.name, key))
        if not spec.partial:
            spec.key_text = ""

    def _needs_models(self, spec: JobSpec, named: Mapping[str, Any]) -> bool:
        """A `key` that names only plain values leaves validation to the worker."""
        names = self.parameters.key
        if spec.key_text or not isinstance(names, list | tuple):
            return True
        return not all(isinstance(named.get(name), str | int | None) for name in names)

    def _validated(self, validate: validation.Validator, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self.task.serializer == "json":  # Strict validation takes the list that a worker gets, but not a tuple.
            args, kwargs = codec.loads(codec.dumps((args, kwargs)))
        try:
            return validate(*args, **kwargs)
        except SoftTimeLimitExceeded:
            raise
        except Exception as error:
            raise BadArguments(f"The arguments of {self.name} are not valid: {codec.describe(error)}") from error

    def limits_for(self, args: Sequence[Any], kwargs: Mapping[str, Any], scope: str | None) -> tuple[LimitSpec, ...]:
        """Those with `per` come first, so that a job which waits for its tenant keeps no place from other tenants."""
        found = []
        for number, limit in enumerate(self.limits):
            if limit.concurrency or limit.rate or limit.ordered:
                name = limit.name or f"task {self.name}" + f" {number}" * bool(number)
                id = digest("gate", name, self.parameters.per(limit.per, args, kwargs) if limit.per else "")
                found.append((not limit.per, scoped(id, scope) if limit.per else id, limit))
        return tuple(limit.spec(id) for _, id, limit in sorted(found))

    def lane(self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> str:
        app = self.task.app
        chosen = {key: options[key] for key in ROUTING if options.get(key) is not None} if options else {}
        if self._inherits_priority and (parent := internals.worker_task()):
            chosen.setdefault("priority", (parent.request.delivery_info or {}).get("priority"))
        if self._lane and not chosen:
            return self._lane
        wishes = {key: value for key, value in {**self.routing, **chosen}.items() if value is not None}
        wishes = {**{key: options[key] for key in options.keys() - ROUTING.keys()}, **wishes}  # For a router to read.
        route = app.amqp.router.route(wishes, self.name, args, kwargs, self.task)
        route = {key: getattr(route[key], "name", route[key]) for key in ROUTING if route.get(key) is not None}
        for key in ("queue", "exchange", "routing_key"):
            name = route.get(key, "")
            if not (isinstance(name, str) and name.isprintable() and len(name.encode()) <= 255):
                raise BadArguments(f"The {key} of {self.name} must be printable text up to 255 bytes: {name!r:.80}")
        for key in route.keys() & {"time_limit", "soft_time_limit"}:
            route[key] = to_seconds(route[key], f"{self.name}: {key}")
        if 0 < (self.task.time_limit or 0) < (self.task.soft_time_limit or 0):
            raise BadArguments(f"{self.name}: soft_time_limit must be less than or equal to time_limit")
        lane = str(Lane(self.name, route.pop("queue", app.conf.task_default_queue), route))
        if len(lane) > LONGEST_LANE:
            raise BadArguments(f"The name and routing of {self.name} take more than {LONGEST_LANE} characters")
        if self._static and not chosen:
            self._lane = lane
        return lane

    def policy(self, error: BaseException) -> RetryPolicy | None:
        return next((policy for policy in self.policies if policy.matches(error)), None)


class TaskConfigs:
    def __init__(self, app: Celery, settings: Settings, scopes: "Scopes") -> None:
        self._app, self._settings, self._scopes = app, settings, scopes
        self._configs: dict[str, TaskConfig] = {}

    def __getitem__(self, name: str) -> TaskConfig:
        if name not in self._configs:
            task = self._app.tasks[name]
            if not is_idempotent(task):
                raise NotRegistered(name)
            self._configs[name] = TaskConfig(task, self._settings, self._scopes)
        return self._configs[name]

    def bind(self, step: JobSpec, result: str, identity: str) -> JobSpec:
        """Key a partial spec by the stored result before it. One that cannot take that result fails."""
        try:
            if step.kind in (Kind.TASK, Kind.WORKFLOW):
                value = codec.loads(result, codec.accepted_by(self._app))
                return self[Lane.parse(step.lane).task].complete(step, value, identity)
            spelled = identity or (
                canonical(codec.loads(result)) if result[0] not in "!?" else result.removesuffix(codec.SECRET)
            )
            return set_key(replace(step, partial=False), digest(step.unscoped or step.key, spelled))
        except (BadArguments, ResultUnavailable) as error:
            if isinstance(error.__cause__, MemoryError):  # No fault of the step's.
                raise error.__cause__ from None
            return replace(step, key=digest(step.key, result), partial=False, error=codec.dump_error(error))


def _limits_of(task: Any, settings: Settings) -> tuple[Limit, ...]:
    return as_limits(settings.for_task(task.name).get("limit", task.limit), f"{task.name}: limit")


def is_idempotent(task: Any) -> bool:
    return hasattr(task, "retry_policies")


def set_timing(spec: JobSpec, options: Mapping[str, Any], app: Celery) -> None:
    def moment(value: datetime | str, name: str) -> int:
        try:
            return max(1, round(maybe_make_aware(maybe_iso8601(value), app.timezone).timestamp() * SECOND))
        except (TypeError, ValueError):
            raise BadArguments(f"{name} must be a datetime, or one as ISO 8601 text, not {value!r:.80}") from None

    if options.get("countdown"):
        spec.delay = to_wait(options["countdown"], "countdown")
    elif options.get("eta"):
        spec.at = min(moment(options["eta"], "eta"), 35 * 10**14)
    if isinstance(expires := options.get("expires"), datetime | str):
        spec.expires_at = moment(expires, "expires")
    elif expires is not None:
        spec.expires_in = to_wait(expires, "expires")


def is_watched() -> bool:
    """Whether anyone receives the publish signals. The first receiver is the library's own, for scopes."""
    return len(signals.before_task_publish.receivers) > 1 or bool(signals.after_task_publish.receivers)


def lineage() -> dict[str, str]:
    """The ids that Celery gives a message which a task sends."""
    parent = internals.worker_task()
    return {"root_id": parent.request.root_id or parent.request.id, "parent_id": parent.request.id} if parent else {}


def properties_of(options: Mapping[str, Any], stamps: Sequence[str] = ()) -> dict[str, Any]:
    """The options that Celery would leave to the broker, such as `app_id` or `MessageGroupId`."""
    left = {name: options[name] for name in options.keys() - _NO_PROPERTIES if name not in stamps}
    return {name: value for name, value in left.items() if value is not None and codec.dump_exactly(value)}


def add_headers(app: Celery, spec: JobSpec, args: Any, kwargs: Any, options: Mapping[str, Any]) -> None:
    """Keep what the job's own message would have carried, and let tracing libraries add theirs."""
    headers = dict(options.get("headers") or ())
    if options:
        headers.update({key: options[key] for key in _AS_HEADERS if options.get(key) is not None})
        if nesting := options.get("replaced_task_nesting"):
            headers["replaced_task_nesting"] = nesting
        if stamped := options.get("stamped_headers") or ():
            headers["stamps"] = {name: options.get(name) for name in stamped}
        if properties := properties_of(options, stamped):
            headers[PROPERTIES] = properties
    if replaying.get():  # The rest is added if the call turns out to be new.
        spec.headers = codec.dumps(headers, what="The headers") if headers else ""
        return
    if parent := lineage():
        headers = {**parent, **headers}
    headers = with_app_headers(app, Lane.parse(spec.lane).task, args, kwargs, headers)
    sentry: Any = sys.modules.get("sentry_sdk")
    integration = sentry and sentry.get_client().get_integration("celery")
    if integration and headers.pop("sentry-propagate-traces", integration.propagate_traces):
        headers.update(sentry.get_isolation_scope().iter_trace_propagation_headers(span=sentry.get_current_span()))
    if is_watched():
        task, queue, _ = Lane.parse(spec.lane)
        spec.id = spec.id or new_id()
        spec.announced = spec.announced or spec.id
        headers.update(id=spec.announced, task=task)
        message: dict[str, Any]
        message = {"sender": task, "body": (args, kwargs, {}), "headers": headers, "exchange": "", "routing_key": queue}
        properties = headers.pop(PROPERTIES, {})
        signals.before_task_publish.send(**message, declare=[], properties=properties, retry_policy={})
        signals.after_task_publish.send(**message)
        del headers["id"], headers["task"]
        if properties:
            headers[PROPERTIES] = properties_of(properties)
    if headers:
        spec.headers = codec.dumps(headers, what="The headers")
