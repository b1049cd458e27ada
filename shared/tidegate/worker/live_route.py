"""Buys one reply with a live call, and finds out whose fault a failure is.

    queue at the gate -> reserve money -> claim -> lock -> admit -> confirm -> send -> blame

Money, the lease and the lock are taken only when the gate says that the call is about to go. So a worker
that dies leaves little more as possibly billed than the calls that it had sent.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from tidegate import provider
from tidegate.config import Config
from tidegate.config.models import Endpoint
from tidegate.core import lifecycle
from tidegate.core.calls import Estimate, Reply, Request, Usage
from tidegate.core.clock import Clock
from tidegate.core.errors import Failure, TaskFailed
from tidegate.core.index_keys import flow_of
from tidegate.core.money import NOTHING, Spend, cost, worst_cost
from tidegate.core.outcomes import is_suspect, model_hold, needs_evidence
from tidegate.core.record import NO_BILL, Bill, Lease
from tidegate.gate import Denied, Gates, Permit, Place
from tidegate.gate.budget import Budget, Reservation
from tidegate.operations.reuse import token_limit
from tidegate.store import Store
from tidegate.store.replies import StoredReply
from tidegate.worker.attempt import Attempt
from tidegate.worker.canary import canary
from tidegate.worker.job import BEAT, Blocked
from tidegate.worker.packing import Packer, PackMember
from tidegate.worker.prefixes import PrefixWarmer
from tidegate.worker.scheduler import Scheduler
from tidegate.worker.snapshot import Snapshot

T = TypeVar("T")
Lock = Callable[[], Awaitable[bool]]

OVER_TIME = "The task ran past queue.task_limit. Raise the limit, then redrive it."
OVER_TPM = "It needs more tokens than the model's tpm allows. Shorten or split it."
OVER_BUDGET = (
    "One call may cost more than a whole day's budget. Shorten it, or raise [budget] and redrive it."
)


class CallFailed(Exception):
    def __init__(self, reply: Reply, failure: Failure, *, is_own: bool) -> None:
        self.reply = reply
        self.failure = failure
        self.is_own = is_own  # The failure is the task's, and not the endpoint's.


class SentCall(NamedTuple):
    request: Request
    reply: Reply
    permit: Permit
    is_canary: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class LiveRoute:
    store: Store
    config: Config
    clock: Clock
    models: provider.Caller
    gates: Gates
    budget: Budget
    snapshot: Snapshot
    scheduler: Scheduler
    packer: Packer
    prefixes: PrefixWarmer = field(default_factory=PrefixWarmer)
    thinking: provider.ThinkingModels = field(default_factory=provider.ThinkingModels)

    async def buy(self, attempt: Attempt, request: Request, lock: Lock) -> StoredReply | None:
        """Returns None if another task took the lock first. Raises CallFailed if there is no answer."""
        attempt.job.enter("waiting")
        self.check_may_run(attempt, request.model)
        if self.scheduler.is_crowded(request.model):
            raise Blocked("crowded")
        self.models.prepare()
        async with self.prefixes.warming(attempt.job, request):
            sent = await self._get_answer(attempt, self.thinking.adjust(request), lock)
        if sent is None:
            return None
        usage, endpoint = sent.reply.usage, sent.permit.endpoint
        return StoredReply.of(
            sent.reply,
            task_id=attempt.record.task.task_id,
            model=endpoint.model,
            money=cost(usage, endpoint) if usage else 0,
            max_tokens=token_limit(request, endpoint),
        )

    async def claim(self, attempt: Attempt, at_risk: Bill = NO_BILL) -> None:
        """Takes or updates the lease. `at_risk` is what the next call may cost if this worker vanishes."""
        job, epoch, now = attempt.job, self.snapshot.controls.epoch, self.clock.now
        lease = Lease(job.token, now() + self.config.queue.visibility, attempt.bill.plus(at_risk))
        attempt.is_claimed = True  # Noted first, since the write may land without a reply.
        job.record, is_ours = await self.store.records.apply(
            job.record or attempt.record,
            lambda found: lifecycle.claim(found, job.ticket, attempt.plan, lease, now()),
        )
        if not is_ours:
            raise Blocked("not_ours")
        attempt.epoch = epoch

    def check_may_run(self, attempt: Attempt, model: str) -> None:
        if missed := lifecycle.missed_deadline(attempt.record.task, self.clock.now()):
            raise TaskFailed(missed.code, missed.message)
        if reason := self.snapshot.blocks(flow_of(attempt.record)._replace(model=attempt.plan.model)):
            raise Blocked(reason)
        if model in self.snapshot.controls.paused_models:  # The fallback, which is not the task's flow.
            raise Blocked("busy")

    async def _get_answer(self, attempt: Attempt, request: Request, lock: Lock) -> SentCall | None:
        """Calls until the request itself has been answered, or has failed alone."""
        group: Hashable = None  # Of the tasks with which it may share a call.
        while True:
            estimate = provider.estimate(request, self.config.models[request.model])
            self._check_budget(attempt, request.model, estimate)
            suspect, gate = is_suspect(attempt.record), self.gates[request.model]
            member = self.packer.join(attempt.record, request, estimate, group, suspect=suspect)
            # A task that has begun, as one that needs a repair has, goes before those that have not.
            place = member or gate.join(
                estimate, suspect=suspect, turn="next" if attempt.has_called else "last"
            )
            sent = await self._call(attempt, request, estimate, place, lock)
            if sent is None:
                return None
            reply, failure = sent.reply, sent.reply.failure
            if sent.is_canary and failure and needs_evidence(reply):
                raise CallFailed(reply, failure, is_own=False)
            if sent.is_canary:
                continue  # The endpoint is back.
            if with_thinking := self.thinking.learn(request, reply):
                request = with_thinking
                continue
            if failure is None:
                return sent
            is_own = await self._is_own_fault(attempt, sent)
            if is_own and member and (group := member.next_group(failure)):
                continue  # Any of the call's inputs may be the cause.
            if reply.is_answer:
                return sent
            raise CallFailed(reply, failure, is_own=is_own)

    async def _call(
        self,
        attempt: Attempt,
        request: Request,
        estimate: Estimate,
        place: Place | PackMember,
        lock: Lock | None,
    ) -> SentCall | None:
        """One call. A canary, which buys no reply, has no lock."""
        job, is_canary = attempt.job, lock is None
        with place:
            job.enter("waiting")
            with job.interruptible():
                endpoint = _admitted(await place.near(), attempt)
            # A task that has failed before may always fail, so it cannot show that an outage is over.
            if place.is_probe and attempt.record.error and not is_canary:
                request, is_canary = canary(request), True
                estimate = provider.estimate(request, endpoint)
            with job.interruptible():
                reservation = await self._reserve(_worst(attempt, estimate, endpoint))
            try:
                at_risk = Bill(possibly_billed_calls=1, possibly_billed_money=reservation.worst.money)
                await self.claim(attempt, at_risk)
                if lock and not await lock():
                    return None
                with job.interruptible():
                    permit = _admitted(await place.admit(), attempt)
                await self._confirm(attempt, request.model, at_risk)
                member = place if isinstance(place, PackMember) else None
                reply = await self._send(attempt, request, permit.endpoint, estimate, reservation, member)
            finally:
                reservation.settle(NOTHING)  # Only the first settlement counts.
            permit.settle(reply, is_canary=is_canary)
        return SentCall(request, reply, permit, is_canary)

    def _check_budget(self, attempt: Attempt, model: str, estimate: Estimate) -> None:
        """Keeps a call that fits at none of the endpoints' prices from taking a place at the gate."""
        worst = min(_worst(attempt, estimate, endpoint) for endpoint in self.gates[model].endpoints)
        if misfit := self.budget.check(worst):
            raise self._over_budget(misfit, worst)

    async def _reserve(self, worst: Spend) -> Reservation:
        reservation = await self.budget.reserve(worst)
        if isinstance(reservation, str):
            raise self._over_budget(reservation, worst)
        return reservation

    def _over_budget(self, reason: str, worst: Spend) -> Exception:
        if reason == "never":
            return TaskFailed("invalid_request", OVER_BUDGET)
        return Blocked("busy") if reason == "busy" else Blocked("held", self.budget.hold(worst))

    async def _confirm(self, attempt: Attempt, model: str, at_risk: Bill) -> None:
        """Returns at a moment when the lease is live and no pause or cancel can have returned unseen."""
        while True:
            await self.snapshot.ensure_fresh()
            self.check_may_run(attempt, model)
            lease = attempt.job.record and attempt.job.record.lease
            if not lease or lease.token != attempt.job.token:
                raise Blocked("not_ours")
            is_live = lease.until - self.clock.now() > BEAT * self.config.queue.visibility
            if is_live and attempt.epoch == self.snapshot.controls.epoch:
                return
            await self.claim(attempt, at_risk)

    async def _send(
        self,
        attempt: Attempt,
        request: Request,
        endpoint: Endpoint,
        estimate: Estimate,
        reservation: Reservation,
        member: PackMember | None,
    ) -> Reply:
        job, loop = attempt.job, asyncio.get_running_loop()
        if member and member.is_too_late:
            raise Blocked("crowded")
        if not attempt.has_called:  # Counted from the first call, since waiting for quota must fail no task.
            attempt.has_called, over_time = True, TaskFailed("timeout", OVER_TIME)
            interrupt = partial(job.interrupt, over_time, even_in_call=True)
            attempt.held.callback(loop.call_later(self.config.queue.task_limit, interrupt).cancel)
        started_at, reply = loop.time(), Reply()  # A call that is cut off has no reply, and may be billed.
        with job.interruptible():
            job.enter("calling")
            try:
                reply = await (member.call() if member else self.models.call(request, endpoint))
            finally:
                job.enter("saving")
                calls = int(member is None or member.is_first)  # A shared call is counted once.
                bill = _bill(reply, estimate, endpoint)._replace(calls=calls)
                money = bill.money + bill.possibly_billed_money
                reservation.settle(Spend(money, reservation.worst.tasks * bill.billed_calls))
                attempt.bill, attempt.request_id = attempt.bill.plus(bill), reply.request_id
                errors = {f"error/{reply.failure.code}": 1} if reply.failure else {}
                call_ms = round((loop.time() - started_at) * 1000)
                if calls:
                    self.store.counting.count(attempt.record, {"call_ms": call_ms, **errors})
        return reply

    async def _is_own_fault(self, attempt: Attempt, sent: SentCall) -> bool:
        """Whether a failure is the task's: it is, if the endpoint takes other calls or a canary."""
        if not needs_evidence(sent.reply):
            return True

        async def send_canary() -> None:
            request = canary(sent.request)
            estimate = provider.estimate(request, sent.permit.endpoint)
            await self._call(attempt, request, estimate, sent.permit.canary_place(estimate), None)

        try:
            return await sent.permit.is_own_fault(sent.reply, send_canary)
        except Blocked as blocked:
            # The canary could not be sent, as after a timeout near the end of an invocation. That excuses
            # a call that may be billed only once, or a row that always times out could be bought for ever.
            # A few such rows open the breaker by themselves, so it is no evidence at a stopping worker.
            is_down = blocked.reason != "stopping" and self.gates[sent.request.model].breaker_open is not None
            return sent.reply.billable and is_suspect(attempt.record) and not is_down


def _worst(attempt: Attempt, estimate: Estimate, endpoint: Endpoint) -> Spend:
    """`budget.daily_tasks` counts a task at its first billed call."""
    is_first = not (attempt.record.has_paid or attempt.bill.billed_calls)
    return Spend(worst_cost(estimate.worst, endpoint), int(is_first))


def _admitted(answer: T | Denied, attempt: Attempt) -> T:
    if not isinstance(answer, Denied):
        return answer
    if answer.reason == "too_large":
        raise TaskFailed("invalid_request", OVER_TPM)
    raise Blocked("held", model_hold(attempt.plan.model)) if answer.reason == "denied" else Blocked("busy")


def _bill(reply: Reply, estimate: Estimate, endpoint: Endpoint) -> Bill:
    if usage := reply.usage:
        money = cost(usage, endpoint)
        saving = cost(Usage(usage.input_tokens, usage.output_tokens), endpoint) - money
        return Bill(1, 1, usage.input_tokens, usage.output_tokens, money, cache_saving=saving)
    if reply.billable:
        return Bill(1, 1, possibly_billed_calls=1, possibly_billed_money=worst_cost(estimate.worst, endpoint))
    return Bill(calls=1)
