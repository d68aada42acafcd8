"""Draws a program from a seed.

Each program uses only some of the features, since a few that meet often find more than all of them thinly spread.
"""

from dataclasses import replace
from random import Random

from .language import COUNTDOWN, DAY, EXPIRES, HOUR, MINUTE, Action, Call, Flow, Program, Work, calls_in

TASKS = ("derived", "sync", "each", "fragile", "limited", "rated", "brief", "patient", "ordered")
BODIES = ("replace", "open", "add", "send", "call")
SHAPES = ("group", "chord", "batch", "native", "hook", "large", "countdown", "expires", "key", "alone")
ACTIONS = ("retry", "revoke", "resolve", "forget", "filter", "pause", "direct", "wait", "age", "transaction", "crash")
ACTIONS += ("free", "reschedule")


class Generator:
    def __init__(self, seed):
        self.seed, self.random = seed, Random(seed)
        share = self.random.choice([0.2, 0.35, 0.6])
        self.features = {name for name in (*TASKS, *BODIES, *SHAPES, *ACTIONS) if self.random.random() < share}
        self.features |= {name for name in ("undo", "meanwhile", "retry", "revoke") if self.random.random() < 0.6}
        self.features |= {name for name in ("twice", "outage", "shared") if self.random.random() < 0.25}
        if self.random.random() < 0.3:  # An operator who does a great deal.
            self.features |= {"retry", "revoke", "resolve", "forget", "busy"}
        if self.random.random() < 0.4:  # Chains that compete for steps, which is where undoing is hardest.
            self.features |= {"undo", "shared", "meanwhile", "group", "large", "failing"}
        self.works, self.nested, self.keys = [], [], 0

    def maybe(self, feature, chance):
        return feature in self.features and self.random.random() < chance

    def some(self, names):
        return [name for name in names if name in self.features]

    def program(self):
        for name in "abcdefgh"[: self.random.randint(3, 8)]:
            self.works.append(self.work(name))
        self.shapes = [self.sendable() for _ in range(self.random.randint(1, 4))]
        first = self.shapes if "failing" in self.features else self.shapes[:1]
        actions = [
            *(Action("send", (shape,)) for shape in first),
            *(self.action(0) for _ in range(self.random.randint(4, 24))),
        ]
        inline, small = self.random.choice([1, 1, 2, 3, None]), self.random.random() < 0.3
        return Program(self.seed, inline, small, tuple(self.works), tuple(actions))

    def work(self, name):
        """Its body uses only earlier works, so no program waits for itself."""
        task = self.random.choice(["once", "once", *self.some(TASKS)])
        work = Work(task, name, self.maybe("large", 0.4))
        if len(self.works) < 2 or not self.some(BODIES) or self.random.random() < 0.55:
            return work
        does = self.random.choice(self.some(BODIES))
        if does == "call":
            # Neither an ordered task, nor a ttl=0 task that replaces itself, can ever answer a direct call.
            callees = [w for w in self.works if w.task != "ordered" and (w.task, w.does) != ("sync", "replace")]
            if task == "ordered":  # The callee could hand its work to a job behind the caller in the line.
                callees = [each for each in callees if not each.does]
            return replace(work, does=does, inner=Call(self.random.choice(callees))) if callees else work
        return replace(work, does=does, inner=self.batch(1) if does == "open" else self.shape(1, set()))

    def sendable(self):
        if self.maybe("batch", 0.35):
            return replace(self.batch(1), key=self.key())
        if self.maybe("native", 0.3):
            return self.canvas(set(), False)
        self.nested.append(flow := self.flow(2, set()))
        return replace(flow, key=self.key()) if self.maybe("key", 0.3) else flow

    def key(self):
        self.keys += 1
        return f"key-{self.keys}"

    def hook(self):
        return self.random.choice(["hook", "hook_each"]) if self.maybe("hook", 0.6) else ""

    def batch(self, depth):
        members = tuple(self.shape(depth, set()) for _ in range(self.random.randint(1, 3)))
        return Flow("batch", members, self.hook())

    def shape(self, depth, used, given=False, in_chain=False):
        """`used` has the works of the chains round it, none of which may ask twice for one job."""
        if not depth or self.random.random() > 0.3:
            return self.call(used, given, in_chain)
        known = [flow for flow in self.nested if not used & {call.work for call in calls_in(flow)}]
        if known and self.maybe("shared", 0.7):
            flow = self.random.choice(known)
            used.update(call.work for call in calls_in(flow))
            return flow
        flow = self.canvas(used, given) if self.maybe("native", 0.3) else self.flow(depth - 1, used, given)
        self.nested += [flow] * (not given)
        return flow

    def call(self, used, given=False, in_chain=False):
        free = [work for work in self.works if work not in used]
        if not free:
            free = [Work("once", f"x{self.key()[4:]}")]
        work = self.random.choice(free)
        used.add(work)
        undo = ""
        if in_chain and work.does != "replace" and self.maybe("undo", 0.6):
            undo = self.random.choice(["s", "s", "si"]) if work.task in ("once", "fragile") else "s"
        takes = given and self.random.random() < 0.5
        return Call(work, takes, undo, COUNTDOWN * self.maybe("countdown", 0.15), EXPIRES * self.maybe("expires", 0.3))

    def canvas(self, used, given):
        kind = self.random.choice(["chain", "chain", "group"])
        calls = tuple(self.call(used, given or (kind == "chain" and position > 0)) for position in range(2))
        return Flow(kind, calls, native=True)

    def flow(self, depth, used, given=False):
        kind = self.random.choice(["chain", "chain", *self.some(["group", "chord"])])
        size = self.random.choice([1, 2, 2, 2, 3, 3, 4])
        if kind == "chain":
            members = tuple(self.shape(depth, used, given or position > 0, True) for position in range(size))
        else:
            members = tuple(self.shape(depth, set(used), given) for _ in range(min(size, 3)))
            used.update(call.work for member in members for call in calls_in(member))
        if kind == "chord":
            members = (Flow("group", members), self.call(used, True))
        return Flow(kind, members, self.hook(), countdown=COUNTDOWN * self.maybe("countdown", 0.15))

    def action(self, depth):
        action = replace(self.plain(), twice=self.maybe("twice", 0.3))
        # A rival would wait for the lock that a transaction has on SQLite, and the transaction for the rival.
        if action.verb in ("transaction", "wait"):
            return action
        if depth == 0 and self.maybe("outage", 0.2):
            return replace(action, meanwhile=(Action("outage"),), at=self.random.randint(0, 6))
        if depth < 2 and self.maybe("meanwhile", 0.3):
            in_body = action.verb in ("run", "direct") and self.random.random() < 0.6
            others = tuple(self.action(depth + 1) for _ in range(self.random.randint(1, 3)))
            return replace(action, meanwhile=others, at=None if in_body else self.random.randint(0, 6))
        return action

    def plain(self):
        choose, number = self.random.choice, self.random.randrange(60)
        verbs = ["send"] * 2 + ["run"] * 7 + ["drain", "spoil", "sweep", *self.some([*ACTIONS, "alone"])]
        verbs += ["send", "send", "spoil", "drain", "drain"] * ("failing" in self.features)
        verbs += self.some(["retry", "revoke", "free", "resolve", "forget"]) * (3 if "busy" in self.features else 1)
        match verb := choose(verbs):
            case "send":
                shape = choose(self.shapes)
                left_open = shape.kind == "batch" and self.random.random() < 0.25
                return Action("abandon" if left_open else "send", (shape,))
            case "alone":
                return Action("send", (self.call(set()),))
            case "run":
                return Action("run", (number, choose(["succeed", "succeed", "succeed", "fail"])))
            case "crash":
                return Action("run", (number, "crash"))
            case "spoil":
                return Action(choose(["spoil", "spoil", "mend"]), (choose([*self.works, "refund"]),))
            case "direct":
                return Action("direct", (choose(self.works), choose(["succeed", "succeed", "fail", "crash"])))
            case "retry" | "revoke" | "free" | "reschedule" | "resolve" | "forget":
                return Action("by_id", (verb, choose(["handle", "member", "listed", "listed", "failed"]), number))
            case "filter":
                task = choose([None, "celery_idem.*", "refund", choose(self.works).task])
                state = choose([None, "FAILURE", "FAILURE", "PENDING", "REVOKED", "STARTED"])
                return Action("by_filter", (choose(["retry", *self.some(["revoke", "forget"])]), task, state))
            case "pause":
                return Action(choose(["pause", "pause", "resume"]), (choose(["refund", choose(self.works).task]),))
            case "wait":
                return Action("wait", (choose([MINUTE, 11 * MINUTE, 11 * MINUTE, 3 * HOUR]),))
            case "age":
                return Action("wait", (choose([3 * HOUR, 2 * DAY, 8 * DAY]),))
            case "transaction":
                return Action("transaction", (choose(["commit", "commit", "roll back"]), choose(self.shapes)))
        return Action(verb)


def generate(seed):
    return Generator(seed).program()
