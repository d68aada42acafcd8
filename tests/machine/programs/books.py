"""The oracle: what was asked for, what the outside world has seen, and what the docs promise about the two.

It knows nothing of the store. Where a person's action lifts a promise, as `forget()` does, the books note that.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

from .language import BRIEF_TTL, DAY, Call, Work, calls_in

ALWAYS_NEW = ("sync", "each")
BY_HAND = "by hand"


@dataclass
class Want:
    """One place where a work was asked for: after which shapes, and not before when."""

    call: Call
    after: tuple
    source: object  # The shape whose result it is given.
    due: float


@dataclass
class Effect:
    """What an outside service did for one idempotency key, or a person did in its place."""

    work: Work
    given: tuple
    receipt: str
    began: int = 0  # The tick of its latest body.
    job: str = ""  # The id of the job whose body returned it.
    returned: bool = False
    recorded: bool = False  # For certain: its body returned while its lease could not have run out.
    refunds: set = field(default_factory=set)
    relied_on_by: str = ""


def short(value):
    """A result without the padding that makes it large."""
    if isinstance(value, list | tuple):
        return [short(each) for each in value]
    return value.rstrip(".") if isinstance(value, str) else value


class Books:
    def __init__(self):
        self.now, self.ticks = 0, count(1)
        self.broken = []  # Promises. A body cannot raise these: the library would take them for its failure.
        self.wants = defaultdict(list)
        self.effects = defaultdict(dict)  # By work, then by idempotency key.
        self.receipts = {}
        self.callbacks = defaultdict(set)
        self.senders = set()
        # What people have done: to which works, or to "flow", "refund" or "hook".
        self.touched = {verb: set() for verb in ("retry", "revoke", "free", "reschedule", "resolve", "forget")}
        self.own_sake = set()

    def expect(self, holds, promise, detail=""):
        if not holds:
            self.broken.append(f"{promise}: {detail}")

    def ask(self, shape, sender=None):
        """Note a send. A `sender` that makes the same one again, as a retried job does, asks for nothing more."""
        if sender is None or (sender, shape) not in self.senders:
            self.senders.add((sender, shape))
            self._ask(shape, (), None, self.now)

    def _ask(self, shape, after, source, due):
        due += shape.countdown
        if isinstance(shape, Call):
            self.wants[shape.work].append(Want(shape, after, source if shape.takes else None, due))
            return
        for member in shape.members:
            self._ask(member, after, source, due)
            if shape.in_order:
                after, source = (*after, member), member

    def touch(self, verb, subjects, revoked):
        self.touched[verb].update(subjects)
        if verb == "free":
            self.touched["revoke"].update(subjects)
        # A step that a person takes up after its flow has let go of it runs for its own sake.
        if verb == "retry" and (revoked or self.flows_were_overruled() or "flow" in self.touched["revoke"]):
            self.own_sake.update(subjects)

    def may_be_forgotten(self, what):
        ttl = BRIEF_TTL if getattr(what, "task", "") == "brief" else 7 * DAY
        return what in self.touched["forget"] or self.now >= ttl

    def may_be_freed(self, what):
        return not self.touched["free"].isdisjoint({what, "flow"})

    def flows_were_overruled(self):
        return any("flow" in self.touched[verb] for verb in ("resolve", "forget"))

    def is_done(self, shape, standing):
        """Whether it may have succeeded; with `standing`, in a run that has not been undone."""
        if not isinstance(shape, Call):
            return "flow" in self.touched["resolve"] or all(self.is_done(each, standing) for each in shape.members)
        work = shape.work
        effects = [each for each in self.effects[work].values() if each.returned and not (standing and each.refunds)]
        if work.does in ("replace", "open") and work not in self.touched["resolve"]:
            return bool(effects) and self.is_done(work.inner, False)
        return bool(effects)

    def is_result_of(self, shape, value):
        if value == BY_HAND:
            return True
        if isinstance(shape, Call):
            effect = self.receipts.get(value) if isinstance(value, str) else None
            replaced = shape.work.does == "replace" and self.is_result_of(shape.work.inner, value)
            return replaced or (effect is not None and effect.work == shape.work and effect.returned)
        if shape.kind == "batch":
            return value["closed"] and value["succeeded"] == value["total"]
        if shape.in_order:
            return self.is_result_of(shape.members[-1], value)
        fits = isinstance(value, list) and len(value) == len(shape.members)
        return fits and all(map(self.is_result_of, shape.members, value))

    def begin(self, work, given, key):
        """A body has begun under a lease that it holds."""
        effects, wants = self.effects[work], self.wants[work]
        ran = effects.get(key)
        # With ttl=0, a new call of a job whose replacement or batch has failed runs the body again.
        again = work.task == "sync" and work.does in ("replace", "open")
        again |= work.does == "replace" and self.may_be_forgotten(work)  # Its replacement may never have succeeded.
        # A replacement that has failed may have been built from a result that was then undone.
        again |= work.does == "replace" and any(effect.refunds for effect in self.receipts.values())
        again |= self.may_be_freed(work)  # A body that had begun may succeed, and the next call still runs.
        self.expect(not (ran and ran.recorded) or again, "No body runs after its recorded success", work)
        self.expect(not (ran and ran.refunds), "An outside key is not used again after its refund", work)
        # A freed step whose chain may yet undo it is paid for again, since the refund would cancel a shared payment.
        undoable = self.may_be_freed(work) and any(want.call.undo for want in wants)
        if not (ran or undoable or self.may_be_forgotten(work)):
            self._check_new_key(work, given)
        self.expect(wants, "Only what was sent runs", work)
        ready = [want for want in wants if all(self.is_done(shape, False) for shape in want.after)]
        self.expect(ready, "A step runs only after those before it", work)
        if given:
            sources = [want.source for want in ready if want.source]
            fits = any(self.is_result_of(source, given[0]) for source in sources)
            self.expect(fits, "A step is given the result before it", f"{work} got {given}")
        if not any(self.touched.values()):
            self.expect(any(want.due <= self.now for want in wants), "Nothing starts before its countdown", work)
        if work not in self.own_sake:
            paid = any(all(self.is_done(shape, True) for shape in want.after) for want in ready)
            self.expect(paid, "Nothing is shipped for a refunded charge", work)

    def _check_new_key(self, work, given):
        if {work, "flow"} <= self.touched["resolve"]:
            return  # What was resolved may have been the Celery message that waited for it.
        standing = [
            effect
            for effect in self.effects[work].values()
            if not effect.refunds and (effect.recorded or work not in self.touched["resolve"])
        ]
        if work.task == "each":
            lifted = any(self.touched[verb] for verb in ("forget", "resolve")) or self.now >= BRIEF_TTL
            # The run after `free=True` makes new calls, and a person may also retry those of the run before it.
            lifted = lifted or bool(self.touched["free"] and work in self.touched["retry"])
            self.expect(lifted or len(standing) < len(self.wants[work]), "A PER_CALL call runs once", work)
        elif work.task == "derived":
            # A group's results count as that group's identity, so equal lists may be two jobs.
            same = [each for each in standing if each.given == given and not (given and isinstance(given[0], list))]
            self.expect(not same or BY_HAND in given, "A key has one effect until it is undone or forgotten", work)
        elif work.task != "sync":
            self.expect(not standing, "A key has one effect until it is undone or forgotten", work)

    def effect(self, work, given, key):
        if key not in self.effects[work]:
            effect = self.effects[work][key] = Effect(work, given, f"{work.name}#{next(self.ticks)}")
            self.receipts[effect.receipt] = effect
        effect = self.effects[work][key]
        effect.began = next(self.ticks)
        return effect

    def undone_by(self, work, given, key):
        """The effect that an undo is for. One written with `.si()` names only the work."""
        if given and given[0] != BY_HAND:
            return self.receipts.get(given[0])
        effects = [each for each in self.effects[work].values() if each.returned]
        return max(effects, key=lambda each: (key in each.refunds, not each.refunds, each.began), default=None)

    def refund(self, work, given, key):
        effect = self.undone_by(work, given, key)
        self.expect(effect and effect.work == work and effect.returned, "Only a success is undone", f"{work} {given}")
        self.expect(any(want.call.undo for want in self.wants[work]), "Only a step with an undo is undone", work)
        if effect:
            effect.refunds.add(key)
            once = len(effect.refunds - {BY_HAND}) == 1 or self.may_be_forgotten("refund")
            self.expect(once or (not given and self.may_be_forgotten(work)), "A run is undone once", effect.receipt)
            self._check_reliance(effect)

    def rely(self, receipt, who):
        if isinstance(receipt, str) and (effect := self.receipts.get(receipt)):
            effect.relied_on_by = who
            self._check_reliance(effect)

    def _check_reliance(self, effect):
        # An undo written with `.si()` does not say which of a forgotten key's runs it is for.
        unsure = self.may_be_forgotten(effect.work) and any(want.call.undo == "si" for want in self.wants[effect.work])
        detail = f"{effect.receipt}, by {effect.relied_on_by}"
        self.expect(unsure or not (effect.refunds and effect.relied_on_by), "What is relied on is not undone", detail)

    def callback(self, event, status, key):
        keys = self.callbacks[status["id"], event]
        keys.add(key)
        self.expect(len(keys) == 1 or self.may_be_forgotten("hook"), "A callback is sent at most once", event)
        ended = status["succeeded"] + status["failed"] + status["cancelled"]
        if event != "on_failure" and "flow" not in self.touched["resolve"]:
            counted = status["succeeded"] if event == "on_success" else ended
            self.expect(status["closed"] and counted == status["total"], "A callback waits for all members", status)

    def check_undone(self, abandoned, kept):
        """Nothing moves any more. `abandoned` are the steps of failed chains, and `kept` those of all other flows."""
        if self.flows_were_overruled() or self.may_be_forgotten("refund"):
            return
        elsewhere = {call.work for sender, shape in self.senders if sender for call in calls_in(shape)}
        for work in abandoned - kept - elsewhere - self.own_sake - self.touched["retry"] - self.touched["resolve"]:
            if all(want.call.undo for want in self.wants[work]) and not work.does and not self.may_be_forgotten(work):
                left = [each.receipt for each in self.effects[work].values() if each.recorded and not each.refunds]
                self.expect(not left, "A step that only failed chains wanted is undone", left)
