"""`chain`, `group`, `chord` and `step`: describes a flow, and compiles it into one spec."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, overload

from celery import Celery, canvas
from celery.exceptions import NotRegistered

from ..errors import BadArguments
from ..model import codec, repeats
from ..model.keys import chosen_key, digest, scoped, set_key
from ..model.rows import FOREVER
from ..model.specs import DEFAULT_TTL, JobSpec, Kind
from ..runtime.calls import Numbering, add_headers, always_new, set_timing
from ..runtime.current import Calls, numbering
from ..runtime.engine import Engine
from ..runtime.eventloop import off_loop
from ..runtime.guards import replaying
from ..runtime.sending import send, weight
from .job import Job

DEEPEST = 100
_FOR_THE_WHOLE = ("countdown", "eta", "idempotency_key")
_NATIVE = ("link", "link_error", "chord", "chain")


class NotIdempotent(TypeError):
    """Something in a flow is a plain Celery task, or needs Celery's own canvas."""


@dataclass(frozen=True)
class Step:
    signature: Any
    undo: Any


@dataclass(frozen=True)
class Flow:
    """A chain or a group that has not been sent."""

    kind: Kind
    members: tuple[Any, ...] = field(repr=False)
    on_failure: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    immutable: bool = False
    args: tuple[Any, ...] = ()  # For its first steps.

    def set(self, immutable: bool | None = None, **options: Any) -> "Flow":
        """A copy with options: `countdown`, `eta` and `idempotency_key` for the whole, others for each job."""
        return replace(self, options={**self.options, **options}, immutable=immutable or self.immutable)

    def __or__(self, other: Any) -> "Flow":
        bare = self.kind is Kind.CHAIN and self == Flow(Kind.CHAIN, self.members)
        return chain(*self.members, other) if bare else chain(self, other)

    def __ror__(self, other: Any) -> "Flow":
        return chain(other, self)

    def link(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"A {self.kind.value} of celery_idem takes no link. Write `flow | callback` instead.")

    def link_error(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"A {self.kind.value} of celery_idem takes no errback. Make it with on_failure= instead.")

    on_error = link_error

    def freeze(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"A {self.kind.value} of celery_idem cannot be frozen, or be part of one of Celery's own canvases. "
            "Take the id from the Job that .delay() returns, and name the flow with idempotency_key=."
        )

    clone = freeze

    def delay(self, *args: Any, **kwargs: Any) -> Job[Any]:
        return self.apply_async(args, kwargs)

    __call__ = delay

    async def adelay(self, *args: Any, **kwargs: Any) -> Job[Any]:
        """`delay()` for async code: it does not block the event loop."""
        return await off_loop(Engine.of(app_of(self)), lambda: self.delay(*args, **kwargs))

    def apply_async(
        self, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> Job[Any]:
        return self._send(args, kwargs, options, here=False)

    def apply(
        self, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> Job[Any]:
        """Run the flow in this process."""
        return self._send(args, kwargs, options, here=True)

    def _send(
        self, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, options: dict[str, Any], here: bool
    ) -> Job[Any]:
        engine = Engine.of(app_of(self))
        spec = Compiler(engine, numbering()).spec(self.set(**options), Given(tuple(args or ()), kwargs or {}))
        return Job.of(engine, spec, *send(engine, [spec], here))


Node = Flow | Step | dict[str, Any]  # Celery's signatures and canvases are dicts.


def _members(given: tuple[Any, ...]) -> tuple[Any, ...]:
    single = len(given) == 1 and isinstance(given[0], Iterable) and not isinstance(given[0], dict | str)
    return tuple(given[0]) if single else given


def chain(*steps: Any, on_failure: Any = None) -> Flow:
    """Steps that run one after another. A `.s()` step receives the result before it, and a `.si()` step does not."""
    return Flow(Kind.CHAIN, _members(steps), on_failure)


def group(*members: Any, on_failure: Any = None) -> Flow:
    """Members that run side by side. The result lists theirs, in order."""
    return Flow(Kind.GROUP, _members(members), on_failure)


@dataclass(frozen=True)
class Header:
    """A chord's members, until it is called with its callback."""

    members: Any
    on_failure: Any

    def __call__(self, callback: Node, **options: Any) -> Job[Any]:
        return chord(self.members, callback, on_failure=self.on_failure).apply_async(**options)


@overload
def chord(header: Flow | Iterable[Any], body: Node, *, on_failure: Node | None = None) -> Flow: ...
@overload
def chord(header: Flow | Iterable[Any], body: None = None, *, on_failure: Node | None = None) -> Header: ...
def chord(header: Any, body: Node | None = None, *, on_failure: Node | None = None) -> Flow | Header:
    """A group, and then a callback that receives its results. `chord(members)(callback)` sends at once."""
    if body is None:
        return Header(header, on_failure)
    whole = isinstance(header, canvas.group) or (isinstance(header, Flow) and header.kind is Kind.GROUP)
    return chain(header if whole else group(header), body, on_failure=on_failure)


def step(signature: Any, *, undo: Any) -> Step:
    """A step of a chain, and the job that undoes it if that chain fails or is revoked."""
    return Step(signature, undo)


def app_of(node: Any) -> Celery | None:
    """The app of a flow's first signature."""
    while isinstance(node, Flow | Step):
        node = node.signature if isinstance(node, Step) else next(iter(node.members), None)
    return getattr(node, "_app", None)


@dataclass(frozen=True)
class Given:
    """What a signature gets from outside, unless it is immutable: arguments now, or a result later."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    result: bool = False


NOTHING, RESULT = Given(), Given(result=True)


def _same_scope(spec: JobSpec) -> dict[str, Any]:
    return {} if spec.scope is None else {"scope": spec.scope or None}


class Compiler:
    """With `repeatable`, a flow with a `ttl=0` step is numbered like a PER_CALL call, instead of being new."""

    def __init__(self, engine: Engine, number: Numbering, repeatable: bool = False, announces: bool = True) -> None:
        self._engine, self._number, self._announces = engine, number, announces
        self._anew = number if repeatable or replaying.get() else always_new

    def spec(self, node: Any, given: Given = NOTHING, **options: Any) -> JobSpec:
        spec = self._compile(node, given, options, 0)
        if spec.steps and (size := weight(spec)) > codec.LARGEST:
            raise BadArguments(f"This flow takes {size:,} bytes, above the limit of 16 MiB. Use a Batch.")
        if spec.steps:
            repeats.check([spec])
        return spec

    def callbacks(self, **signatures: Any) -> dict[str, JobSpec] | None:
        return {name: self.spec(node, RESULT) for name, node in signatures.items() if node is not None} or None

    def _compile(self, node: Any, given: Given, options: Mapping[str, Any], depth: int) -> JobSpec:
        if isinstance(node, dict) and {"task", "options"} <= node.keys():
            node = self._from_celery(node)
        elif not isinstance(node, Flow | Step):
            raise TypeError(f"A flow is made of signatures, such as task.si(1), and flows; not of {node!r}")
        if isinstance(node, Flow):
            if depth >= DEEPEST:
                raise BadArguments(f"Flows can be nested {DEEPEST} deep, and this one is deeper")
            return self._flow(node, NOTHING if node.immutable else given, {**options, **node.options}, depth + 1)
        if isinstance(node, Step):
            raise TypeError("step(..., undo=...) must be directly in a chain, which is what decides to undo it")
        return self._task(node, NOTHING if node.get("immutable") else given, options)

    def _from_celery(self, node: Any) -> Any:
        if any(map(node["options"].get, _NATIVE)):
            raise NotIdempotent(f"{node['task']} has a link. In a flow, use a step or on_failure= instead.")
        kind = node.get("subtask_type")
        if not kind:
            return node
        node = canvas.maybe_signature(node, app=self._engine.app)
        if kind == "chunks" or kind.startswith("x"):
            raise NotIdempotent(f"Celery's {kind} runs tasks inside a plain one. Use a group or a Batch instead.")
        flow = chord(node.tasks, node.body) if kind == "chord" else Flow(Kind(kind), tuple(node.tasks))
        options = {key: value for key, value in node.options.items() if key != "task_id"}
        return replace(flow, options=options, immutable=bool(node.immutable), args=tuple(node.args))

    def _task(self, sig: Any, given: Given, options: Mapping[str, Any]) -> JobSpec:
        try:
            config = self._engine.configs[sig["task"]]
        except NotRegistered:
            raise NotIdempotent(
                f"{sig['task']} is not an idempotent task here. Give it @idempotent_task, and import it."
            ) from None
        args, kwargs = (*given.args, *sig["args"]), {**sig["kwargs"], **given.kwargs}
        options = {**options, **sig["options"]}
        spec = config.spec(args, kwargs, options, self._number, given.result)
        if self._announces:
            add_headers(self._engine.app, spec, args, kwargs, options)
        return spec

    def _flow(self, flow: Flow, given: Given, options: Mapping[str, Any], depth: int) -> JobSpec:
        if unusable := [key for key in (*_NATIVE, "task_id") if options.get(key)]:
            raise NotIdempotent(f"A flow does not take {unusable[0]}=. Use a step, on_failure= or idempotency_key=.")
        given = replace(given, args=(*given.args, *flow.args))
        each = {key: value for key, value in options.items() if key not in _FOR_THE_WHOLE}
        compiler, chosen, scope = self, "idempotency_key" in options, self._engine.scopes.of(options)
        if chosen:
            # The same key must give the same steps, or sending it again would be a conflict.
            key = chosen_key(options["idempotency_key"], "a flow")
            compiler = Compiler(self._engine, Calls(key), repeatable=True, announces=self._announces)
        steps = tuple(
            compiler._step(node, RESULT if position and flow.kind is Kind.CHAIN else given, each, depth)
            if flow.kind is Kind.CHAIN
            else compiler._compile(node, given, each, depth)
            for position, node in enumerate(flow.members)
        )
        spec = JobSpec(kind=flow.kind, lane=flow.kind.lane, steps=steps, scope=scope)
        shares = (((step.scope == scope and step.unscoped) or step.key) + step.fingerprint for step in steps)
        whole = digest(flow.kind.value, *shares)
        ttls = [step.ttl for step in steps if step.ttl or not chosen]
        spec.ttl = min((ttl for ttl in ttls if ttl != FOREVER), default=FOREVER if ttls else DEFAULT_TTL)
        if chosen:
            whole, spec.fingerprint = digest("flow", key), whole
        elif spec.ttl == 0:  # A `ttl=0` step runs on every send, so each send is a new flow.
            whole = digest(whole, self._anew(scoped(whole, scope)))
        set_key(spec, whole)
        spec.partial = any(step.partial for step in (steps[:1] if flow.kind is Kind.CHAIN else steps))
        if flow.kind is Kind.CHAIN and not steps:
            spec.partial = given.result  # It passes that result on.
        if flow.on_failure is not None:
            spec.callbacks = {"on_failure": self.spec(flow.on_failure, RESULT, **_same_scope(spec))}
        set_timing(spec, {key: options.get(key) for key in _FOR_THE_WHOLE}, self._engine.app)
        return spec

    def _step(self, node: Any, given: Given, options: Mapping[str, Any], depth: int) -> JobSpec:
        if not isinstance(node, Step):
            return self._compile(node, given, options, depth)
        spec = self._compile(node.signature, given, options, depth)
        if spec.kind is not Kind.TASK:
            raise TypeError("step() takes one task's signature. Give each step of the inner flow its own undo.")
        spec.undo = self._compile(node.undo, RESULT, _same_scope(spec), depth)
        if spec.undo.kind is not Kind.TASK:
            raise TypeError("undo= takes one task's signature, not a flow")
        return spec
