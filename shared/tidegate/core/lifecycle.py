"""Every change of a record. Each function returns the next version, or None where its guard fails.

    waiting -> running -> succeeded | review | failed       review -> succeeded | failed | waiting
       ^---------'  (retry, snooze or expired lease)        failed -> waiting
    waiting -> succeeded | review | failed  (with no call)  unfinished -> cancelled -> waiting
    succeeded | failed | waiting -> review  (undo of a decision)

The store writes a version only over the one it was made from, so a guard holds at the moment of writing.
"""

from dataclasses import replace
from typing import Literal

from tidegate.core.errors import Failure
from tidegate.core.messages import Part, Task, Ticket
from tidegate.core.names import digest
from tidegate.core.outcomes import Answered, Failed, Outcome, Retry, Snooze, is_route_hold, waiting_hold
from tidegate.core.record import (
    Announcement,
    BeforeDecision,
    Bill,
    Decision,
    Event,
    Lease,
    Plan,
    Record,
    Reviewed,
    State,
)

MAX_HISTORY = 12
MAX_REVIEWED = 16
REJECTED = Failure("rejected", "A reviewer rejected it.")
SENT_IN_BATCH = "sent to the batch API"

RestartReason = Literal["restored", "fresh", "input", "settings", "max_tokens", "shortened"]


def accept(task: Task, plan: Plan, now: float, *, position: int, with_ticket: bool = False) -> Record:
    record = Record(
        key=task.key,
        task=task,
        plan=plan,
        position=position,
        since=now,
        due_at=now,
        has_ticket=with_ticket,
        keeps_ticket=with_ticket,
        history=(Event(round(now, 3), "accepted"),),
    )
    return _deferred(record)


def refuse(new: Record, failure: Failure) -> Record:
    """For a task that ends on arrival."""
    return _end(new, "skipped" if failure.code == "skipped" else "failed", new.since, failure)


def copy_answer(new: Record, first: Record, answer: Answered) -> Record:
    """For a duplicate of a task that has succeeded."""
    copied = replace(_with_result(new, answer), plan=first.plan, bill=Bill(reused_replies=1))
    return _end(copied, "succeeded", new.since, None)


def is_runnable(record: Record, ticket: Ticket, now: float) -> bool:
    if not record.is_open or ticket.serial != record.ticket_seq or is_route_hold(record.hold):
        return False
    if record.lease:
        return record.lease.until <= now
    # A first run is not compared with the clock, which may be a producer's and ahead of ours.
    return (
        not (record.attempts or record.snoozes)
        or not (record.has_ticket or record.hold)
        or record.due_at <= now
    )


def needs_successor(record: Record, spent: Ticket) -> bool:
    """Whether another ticket must be sent before this one is deleted.

    The record is written before its next ticket is sent, so the one before the current may be the only one.
    """
    is_latest = spent.serial >= record.ticket_seq - (record.state == "waiting")
    if record.keeps_ticket:
        return is_latest and (record.is_open or record.lease is not None)
    return is_latest and record.state == "waiting" and record.has_ticket


def claim(record: Record, ticket: Ticket, plan: Plan, lease: Lease, now: float) -> Record | None:
    """Takes the lease, or updates it if it is the caller's already."""
    if holds(record, lease.token):
        return replace(record, lease=lease, plan=plan) if record.state == "running" else None
    if not is_runnable(record, ticket, now):
        return None
    return replace(expire_lease(record, now) or record, state="running", lease=lease, hold=None, plan=plan)


def holds(record: Record, token: str) -> bool:
    return record.lease is not None and record.lease.token == token


def renew(record: Record, token: str, until: float) -> Record | None:
    if record.lease is None or record.lease.token != token:
        return None
    return replace(record, lease=record.lease._replace(until=until))


def complete(
    record: Record, token: str, plan: Plan, outcome: Outcome, bill: Bill, now: float
) -> Record | None:
    """Ends an attempt that holds the lease. A worker that has lost it changes nothing.

    A task that was cancelled or restarted meanwhile keeps its state, and is billed for the calls.
    """
    if not holds(record, token):
        return None
    if record.state != "running":
        return replace(record, lease=None, bill=record.bill.plus(bill))
    return _apply(record, plan, outcome, bill, now)


def complete_unclaimed(
    record: Record, ticket: Ticket, plan: Plan, outcome: Outcome, bill: Bill, now: float
) -> Record | None:
    """Ends an attempt that made no call, and so needed no lease."""
    if not is_runnable(record, ticket, now):
        return None
    return _apply(expire_lease(record, now) or record, plan, outcome, bill, now)


def expire_lease(record: Record, now: float) -> Record | None:
    """The holder vanished, perhaps during a call."""
    if record.lease is None or record.lease.until > now:
        return None
    return replace(
        record,
        state="waiting" if record.state == "running" else record.state,
        lease=None,
        expired_leases=record.expired_leases + 1,
        bill=record.bill.plus(record.lease.bill),
        history=_noted(record, now, "lease expired"),
    )


def release(record: Record, now: float) -> Record | None:
    """The hold has cleared."""
    return (
        replace(record, hold=None, has_ticket=False, due_at=min(record.since, now)) if record.hold else None
    )


def reroute(
    record: Record, hold: str | None, now: float, *, buys_in: str | None = None, is_reply_stored: bool = False
) -> Record | None:
    """Moves a task along the batch route, or with no hold to the executor. `buys_in` is a provider batch."""
    if not is_route_hold(record.hold):
        return None
    if hold is None:
        return replace(record, hold=None, has_ticket=False, due_at=now, is_reply_stored=is_reply_stored)
    if buys_in is None:
        return replace(record, hold=hold, is_reply_stored=False)
    return replace(
        record,
        hold=hold,
        is_reply_stored=False,
        provider_batches=(*record.provider_batches, buys_in),
        history=_noted(record, now, SENT_IN_BATCH),
    )


def bill_line(record: Record, provider_batch: str, bill: Bill) -> Record | None:
    """Adds a line's cost once, whatever has become of the task."""
    if provider_batch not in record.provider_batches:
        return None
    return replace(
        record,
        provider_batches=tuple(each for each in record.provider_batches if each != provider_batch),
        bill=record.bill.plus(bill),
        has_paid=record.has_paid or bill.billed_calls > 0,
    )


def count_trip(record: Record, failure: Failure | None) -> Record:
    """Its line failed or was missing. That uses no attempt."""
    return replace(record, snoozes=record.snoozes + 1, error=failure or record.error)


def pin(record: Record, fingerprint: str) -> Record | None:
    """Fixes the content that the key stands for."""
    if record.plan.fingerprint:
        return None
    return replace(record, plan=replace(record.plan, fingerprint=fingerprint))


def mark_notice_sent(record: Record, since: float) -> Record | None:
    return replace(record, needs_notice=False) if record.needs_notice and record.since == since else None


def announcing(old: Record | None, new: Record) -> Record:
    """Adds an announcement to a transition that ends a task, or brings it to review."""
    if (
        new.is_open
        or new.withdrawn
        or new.state == "skipped"
        or (old and (old.state, old.since) == (new.state, new.since))
    ):
        return new
    return replace(new, announcement=Announcement(new.since))


def miss_deadline(record: Record, now: float) -> Record | None:
    failure = missed_deadline(record.task, now)
    return _end(record, "failed", now, failure) if failure and record.state == "waiting" else None


def missed_deadline(task: Task, now: float) -> Failure | None:
    if task.deadline and task.deadline.timestamp() <= now:
        return Failure(
            "deadline_exceeded", "The deadline passed first. Redrive the task to run it without one."
        )
    return None


def cancel(record: Record, now: float) -> Record | None:
    return _end(record, "cancelled", now, None) if record.is_open or record.state == "review" else None


def withdraw(record: Record, now: float) -> Record | None:
    """Its row has left the file."""
    if record.withdrawn:
        return None
    return replace((record.is_open and cancel(record, now)) or record, withdrawn=True)


def begin_deletion(record: Record, now: float) -> Record | None:
    if record.deletion:
        return None
    return replace(
        cancel(record, now) or record, withdrawn=True, deletion="begun", needs_notice=False, announcement=None
    )


def tombstone(record: Record) -> Record:
    """All that is kept of a deleted task: enough hashes to know its message again."""
    return Record(
        key=record.key,
        task=Task(task_id="-", input_ref=_input_hash(record.task), operation="-", batch=record.task.batch),
        position=record.position,
        plan=Plan(fingerprint=record.plan.fingerprint),
        withdrawn=True,
        state="cancelled",
        since=record.since,
        due_at=0,
        ticket_seq=record.ticket_seq,
        deletion="done",
    )


def is_deleted_copy(record: Record, task: Task, fingerprint: str | None) -> bool:
    """Whether a message under this record's key is a duplicate of a task that was deleted."""
    if not record.deletion:
        return False
    if fingerprint and record.plan.fingerprint:
        return fingerprint == record.plan.fingerprint
    return _input_hash(task) == (record if record.deletion == "done" else tombstone(record)).task.input_ref


def replace_tombstone(record: Record, new: Record) -> Record | None:
    return replace(new, ticket_seq=record.ticket_seq + 1) if record.deletion == "done" else None


def move_input(record: Record, *, old_ref: str, place: tuple[str, Part]) -> Record | None:
    """Its pack is about to be deleted, and its input has been copied to `place`."""
    if record.task.input_ref != old_ref:
        return None
    task = record.task.model_copy(update={"input_ref": place[0], "input_part": place[1]})
    return replace(record, task=task, first_input_ref=_first_input_ref(record))


def _first_input_ref(record: Record) -> str | None:
    """A pack needs no note, since deletion sweeps those."""
    return (record.first_input_ref or record.task.input_ref) if record.came_as_message else None


def _input_hash(task: Task) -> str:
    return digest(task.operation, task.input_part.sha256 if task.input_part else task.input_ref)


def approve(record: Record, decision: Decision, approved: Answered) -> Record | None:
    if record.state != "review":
        return None
    decided = _with_result(_decided(record, decision, approved.key), approved)
    return _undoable(record, _end(decided, "succeeded", decision.at, None))


def reject(record: Record, decision: Decision) -> Record | None:
    if record.state != "review":
        return None
    return _undoable(record, _end(_decided(record, decision, None), "failed", decision.at, REJECTED))


def retry(record: Record, decision: Decision, task: Task, fresh: str) -> Record | None:
    """`task` may point at a corrected input. The key goes on standing for the content first handed in."""
    if record.state != "review" or record.withdrawn:
        return None
    retried = replace(
        _restart(record, task, decision.at, "review retried", decision.by),
        decision=decision,
        fresh=fresh,
        is_corrected=record.is_corrected or task != record.task,
        first_input_ref=_first_input_ref(record) if task != record.task else record.first_input_ref,
    )
    # The input that a correction replaced may be deleted at any time, so that cannot be undone.
    return _undoable(record, retried) if task == record.task else retried


def undo(record: Record, by: str, now: float) -> Record | None:
    """Takes back the last decision. A retry can be taken back only until its call begins."""
    before = record.before_decision
    if before is None or record.lease or record.hold or record.withdrawn or record.state == "cancelled":
        return None
    is_kept = before.result is None and before.result_key == record.result_key
    return replace(
        record,
        **before._replace(result=record.result if is_kept else before.result)._asdict(),
        state="review",
        has_ticket=False,
        needs_notice=False,
        ticket_seq=record.ticket_seq + 1,
        before_decision=None,
        reviewed=_unreviewed(record),
        history=_noted(record, now, "review undone", by),
    )


def redrive(record: Record, now: float, fresh: str) -> Record | None:
    # A conflict or an unreadable message has no work of its own to run, and a withdrawn row is not wanted.
    has_no_work = record.error and record.error.code in ("conflict", "invalid_message")
    if record.state not in ("failed", "cancelled") or has_no_work or record.withdrawn:
        return None
    restarted = _restart(record, record.task.model_copy(update={"deadline": None}), now, "redriven")
    if record.task.input_part is None:  # A producer's own object may have been corrected since.
        restarted = replace(restarted, plan=replace(record.plan, fingerprint=None))
    if record.error == REJECTED:  # The stored reply is the one that was rejected.
        restarted = replace(restarted, fresh=fresh, reviewed=_unreviewed(record))
    return _deferred(restarted)


def restart_reason(record: Record, new: Record, *, has_code: bool) -> RestartReason | None:
    """Why a task that is submitted again must run again. With `has_code`, code sees the whole input."""
    old, plan = record.plan, new.plan
    if record.withdrawn and record.state == "cancelled":
        return "restored"
    if record.state == "skipped":
        return "input"
    is_edited = old.fingerprint != plan.fingerprint
    has_new_settings = old.config_hash not in (None, plan.config_hash) or old.sharing not in (
        None,
        plan.sharing,
    )
    has_new_prompt = (is_edited or has_new_settings) and old.prompt_hash != plan.prompt_hash
    error = record.error.code if record.error else None
    if error == "policy_rejected" and not has_new_prompt:
        return None  # Only a reviewer may send it again, to this model or another.
    if is_edited and (has_code or has_new_prompt or old.request_hash not in (None, plan.request_hash)):
        return "input"
    if record.state == "cancelled":
        return None
    if new.fresh and new.fresh != record.fresh:
        return "fresh"
    if has_new_settings or old.stood_in_for(plan):
        return "settings"
    if (
        record.was_cut or (error == "invalid_request" and not record.is_open)
    ) and old.max_tokens != plan.max_tokens:
        return "max_tokens"
    return "shortened" if record.was_shortened and not record.decision else None


def resubmit(record: Record, new: Record, reason: RestartReason | None) -> Record | None:
    """A submitter hands a task in again, as `new`. It runs again only if there is a reason."""
    if record.deletion:
        return None
    if new.state == "skipped":
        return _skip(record, new)
    # A reviewer's correction stands until the row itself is changed.
    is_corrected = record.is_corrected and (
        reason != "input" or record.plan.prompt_hash == new.plan.prompt_hash
    )
    source = record.task if is_corrected or record.plan.fingerprint == new.plan.fingerprint else new.task
    place = {"input_ref": source.input_ref, "input_part": source.input_part}
    moved = replace(
        record, position=new.position, withdrawn=False, sample=new.sample, is_corrected=is_corrected
    )
    if reason:
        return _run_again(moved, new, new.task.model_copy(update=place), reason)
    names = {"task_id": new.task.task_id, "operation": new.task.operation}
    urgency = {"priority": new.task.priority or record.task.priority, "needed_by": new.task.needed_by}
    urgency = urgency if record.state == "waiting" else {}
    task = record.task.model_copy(update=place | names | urgency)
    moved = replace(moved, task=task, plan=replace(record.plan, fingerprint=new.plan.fingerprint))
    old_by, new_by = record.task.needed_by, task.needed_by
    if is_route_hold(record.hold) and old_by and not (new_by and new_by >= old_by):
        moved = replace(moved, hold=waiting_hold(record.batch_id))  # Its route is chosen again.
    elif new_by and record.state == "waiting" and not is_route_hold(record.hold):
        moved = _deferred(moved)
    return None if moved == record else moved


def _deferred(record: Record) -> Record:
    """A task that has time to spare, or a line in a provider's batch, first waits for its route."""
    can_wait = (record.task.needed_by or record.provider_batches) and not record.lease
    return replace(record, hold=waiting_hold(record.batch_id)) if can_wait else record


def _run_again(record: Record, new: Record, task: Task, reason: RestartReason) -> Record:
    is_same_open_request = record.is_open and record.plan.request_hash == new.plan.request_hash
    restarted = replace(
        _restart(record, task, new.since, "resubmitted", reason),
        plan=new.plan,
        decision=None,
        is_batch_line=new.is_batch_line,
        is_reply_stored=new.is_reply_stored,
        fresh=new.fresh or (record.fresh if is_same_open_request else None),
    )
    if reason == "fresh":
        return _deferred(replace(restarted, reviewed=_unreviewed(restarted)))
    if earlier := record.reviewed.get(new.plan.request_hash or ""):
        restored = replace(restarted, decision=earlier.decision, result_key=earlier.result_key)
        error = None if earlier.result_key else REJECTED
        return replace(
            _end(restored, "failed" if error else "succeeded", new.since, error), needs_notice=False
        )
    return _deferred(restarted)


def _skip(record: Record, new: Record) -> Record | None:
    """What it has cost, and a call in flight, stay with the key."""
    if (record.error, record.task, record.position, record.withdrawn) == (
        new.error,
        new.task,
        new.position,
        False,
    ):
        return None
    return replace(
        new,
        plan=replace(new.plan, model=record.plan.model),
        bill=record.bill,
        provider_batches=record.provider_batches,
        lease=record.lease,
        reviewed=record.reviewed,
        v1_objects=record.v1_objects,
        ticket_seq=record.ticket_seq + 1,
    )


def _apply(record: Record, plan: Plan, outcome: Outcome, bill: Bill, now: float) -> Record:
    uses_attempt = isinstance(outcome, Retry) or (bill.calls > 0 and not isinstance(outcome, Snooze))
    record = replace(
        record,
        plan=plan,
        lease=None,
        before_decision=None,
        bill=record.bill.plus(bill),
        attempts=record.attempts + uses_attempt,
        has_paid=record.has_paid or bill.billed_calls > 0,
    )
    match outcome:
        case Answered(result=result):
            state: State = "review" if result.error or result.needs_review else "succeeded"
            return _end(_with_result(record, outcome), state, now, result.error)
        case Failed(failure):
            return _end(record, "failed", now, failure)
        case Retry() | Snooze():
            return _postpone(record, outcome, now)


def _postpone(record: Record, wait: Retry | Snooze, now: float) -> Record:
    hold = wait.hold if isinstance(wait, Snooze) else None
    keeps_place = isinstance(wait, Snooze) and not wait.delay_s
    due_at = min(record.due_at, now) if keeps_place else now + wait.delay_s
    if record.task.deadline:
        due_at = min(due_at, record.task.deadline.timestamp())
    return replace(
        record,
        state="waiting",
        due_at=due_at,
        hold=hold,
        ticket_seq=record.ticket_seq + 1,
        has_ticket=record.keeps_ticket or not (keeps_place or hold),
        is_reply_stored=False,
        error=wait.failure or record.error,
        snoozes=record.snoozes + isinstance(wait, Snooze),
        doubted_since=wait.doubted_since
        if isinstance(wait, Snooze) and wait.failure
        else record.doubted_since,
        history=_noted(record, now, "requeued", wait.failure.code if wait.failure else hold or ""),
    )


def _with_result(record: Record, answered: Answered) -> Record:
    return replace(
        record,
        result=answered.result if answered.is_small else None,
        result_key=answered.key,
        was_cut=answered.was_cut,
        was_shortened=answered.result.shortened,
    )


def _end(record: Record, state: State, now: float, error: Failure | None) -> Record:
    return replace(
        record,
        state=state,
        since=now,
        hold=None,
        error=error,
        needs_notice=state == "failed",
        history=_noted(record, now, state, error.code if error else ""),
    )


def _restart(record: Record, task: Task, now: float, event: str, detail: str = "") -> Record:
    """The scheduler sends its next ticket. A lease stays, so that a call in flight is not made twice."""
    return Record(
        key=record.key,
        task=task,
        position=record.position,
        plan=record.plan,
        since=now,
        due_at=now,
        lease=record.lease,
        ticket_seq=record.ticket_seq + 1,
        bill=record.bill,
        provider_batches=record.provider_batches,
        history=_noted(record, now, event, detail),
        is_batch_line=record.is_batch_line,
        sample=record.sample,
        fresh=record.fresh if record.result_key is None else None,
        duplicate_of=record.duplicate_of,
        v1_objects=record.v1_objects,
        decision=record.decision,
        reviewed=record.reviewed,
        is_corrected=record.is_corrected,
        first_input_ref=record.first_input_ref,
    )


def _decided(record: Record, decision: Decision, result_key: str | None) -> Record:
    reviewed = [*_unreviewed(record).items()][1 - MAX_REVIEWED :]
    if record.plan.request_hash:
        reviewed.append((record.plan.request_hash, Reviewed(decision, result_key)))
    history = _noted(record, decision.at, f"review {decision.verdict}", decision.by)
    return replace(record, decision=decision, reviewed=dict(reviewed), history=history)


def _undoable(old: Record, decided: Record) -> Record:
    before = BeforeDecision(*(getattr(old, name) for name in BeforeDecision._fields))
    if old.result and decided.result == old.result:  # It need not be in the row twice.
        before = before._replace(result=None, result_key=decided.result_key)
    return replace(decided, before_decision=before)


def _unreviewed(record: Record) -> dict[str, Reviewed]:
    """The decisions on other requests than the present one."""
    return {request: each for request, each in record.reviewed.items() if request != record.plan.request_hash}


def _noted(record: Record, now: float, name: str, detail: str = "") -> tuple[Event, ...]:
    return (*record.history[1 - MAX_HISTORY :], Event(round(now, 3), name, detail))
