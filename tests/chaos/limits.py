"""Finds the flows that started when a limit forbade it."""

from bisect import bisect_left
from math import inf

from .plan import CONCURRENCY, LINES


def beyond_concurrency(spans):
    """Each span is a body's flow, beginning and end."""
    found, ends = [], []
    for flow, began, ended in sorted(spans, key=lambda span: span[1]):
        ends = [end for end in ends if end > began] + [ended]
        found += [flow] * (len(ends) > CONCURRENCY)
    return found


def beyond_rate(starts, rate):
    """Each start is a flow, its claim and its body's beginning. It was admitted somewhere between those two."""
    starts = sorted(starts, key=lambda start: start[1])
    claims, found = [claimed for _, claimed, _ in starts], []
    for at, (flow, claimed, _) in enumerate(starts):
        within = starts[at : bisect_left(claims, claimed + 1)]
        found += [flow] * (sum(began < claimed + 1 for *_, began in within) > rate)
    return found


def out_of_order(starts, ends):
    """Each start is a flow and a time. `ends` has the end of each flow's recorded success."""
    found, last = [], {}
    for flow, began in sorted(starts):
        before = last.get(flow % LINES, flow)
        found += [flow] * (before != flow and began < ends.get(before, inf))
        last[flow % LINES] = flow
    return found
