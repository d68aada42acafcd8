"""The record that a `Job` shows when the store has none: for a member that was pruned, or a call in the outbox."""

from copy import copy

from ..machine.members import error_of
from ..model.interests import Member
from ..model.rows import ENDINGS, PENDING, STATES, SUCCESS, Lane, Phase
from ..model.runs import Batch, Group, Run, Task
from ..model.specs import JobSpec, Kind


def remembered(member: Member, own: Run | None) -> Run:
    """A member's own run, or else one made from its flow's copy: if the run is gone, or the flow left it unfinished."""
    own = own if own and own.phase in STATES else None
    if own and (member.state == PENDING or member.ended) and not (member.withdrawn and member.error):
        return own
    kept = copy(own) if own else Task(id=member.run, lane=str(Lane(member.task)), undo=member.undo)
    kept.phase, kept.due = ENDINGS.get(member.state, Phase.READY), member.ended
    kept.result, kept.error = member.result, None if member.state in (PENDING, SUCCESS) else error_of(member)
    return kept


def unsent(spec: JobSpec) -> Run:
    if spec.kind in (Kind.TASK, Kind.WORKFLOW, Kind.PUBLICATION):
        return Task(id=spec.id, lane=spec.lane, parent=spec.parent, args=spec.args, scope=spec.scope)
    if spec.kind is Kind.RELAY:
        return unsent(spec.steps[0])
    return (Batch if spec.kind is Kind.BATCH else Group)(
        id=spec.id, lane=spec.lane, parent=spec.parent, size=len(spec.steps), scope=spec.scope
    )
