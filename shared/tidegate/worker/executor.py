"""One task's path, from its message to that message's deletion.

    load -> prepare -> get a reply -> validate -> complete -> delete
                       ^--- repair ---'

    get a reply:  read it if it is stored, or else  buy it (`live_route`) -> save

A step that cannot go on raises its cause, and `_decide` alone chooses between failing, retrying and waiting.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tidegate.cloud.ports import CloudError
from tidegate.config import Config
from tidegate.core import lifecycle
from tidegate.core.calls import Request
from tidegate.core.clock import Clock
from tidegate.core.errors import Failure, NewerFormat, TaskFailed
from tidegate.core.log import locate, log, warn
from tidegate.core.names import digest
from tidegate.core.outcomes import (
    REVIEW_HOLD,
    Answered,
    Failed,
    Outcome,
    Snooze,
    after_failed_call,
    backoff_s,
    held,
    model_hold,
    retry_or_fail,
)
from tidegate.core.record import NO_BILL, Bill, Plan, Record, Result
from tidegate.gate import Gates
from tidegate.operations import InvalidOutput, Operation, Operations
from tidegate.operations.reuse import plan_for, reply_id, request_hash, token_limit
from tidegate.provider import is_local
from tidegate.store import Store
from tidegate.store.controls import Level
from tidegate.store.replies import Purchase, StoredReply
from tidegate.worker.attempt import Attempt
from tidegate.worker.bad_answers import BadAnswers
from tidegate.worker.code_process import CodeRunner
from tidegate.worker.job import Blocked, Job
from tidegate.worker.live_route import CallFailed, LiveRoute
from tidegate.worker.memory import Memory
from tidegate.worker.review_slots import ReviewSlots
from tidegate.worker.scheduler import Scheduler
from tidegate.worker.snapshot import Snapshot
from tidegate.worker.trial import rehearse

T = TypeVar("T")

MAX_EXPIRED_LEASES = 8  # An input that kills its worker must not be bought for ever.
LONGEST_FOLLOW_PAUSE_S = 1
KILLS_WORKERS = "Its worker died every time. Check the function's memory, then redrive it."


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    operation: Operation
    content: bytes = field(repr=False)
    request: Request
    reply_id: str
    is_short: bool
    needs_review: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Executor:
    store: Store
    config: Config
    clock: Clock
    operations: Operations
    code: CodeRunner
    route: LiveRoute
    gates: Gates
    snapshot: Snapshot
    scheduler: Scheduler
    memory: Memory
    review_slots: ReviewSlots
    bad_answers: BadAnswers
    queue: str
    _buying: dict[str, asyncio.Event] = field(default_factory=dict)  # By reply id.

    async def execute(self, job: Job) -> None:
        """If this raises, the message is not deleted, and MNS delivers it again."""
        record = job.record = await self._load(job)
        if record and lifecycle.is_runnable(record, job.ticket, self.clock.now()):
            attempt = Attempt(job, record, record.plan)
            try:
                async with attempt.held:
                    outcome: Outcome = await self._ask(attempt, await self._prepare(attempt))
            except Exception as cause:  # noqa: BLE001 - every cause becomes an outcome, so that none can loop
                outcome = self._check_hold(attempt, self._decide(attempt, cause))
            await self._complete(attempt, outcome)
        elif record:
            await self.scheduler.follow_up(job, record)
        await self._delete(job)

    async def _load(self, job: Job) -> Record | None:
        record = self.scheduler.record_for(job.ticket) or await self.store.records.get(job.ticket.key)
        if (
            record and record.lease and not record.is_open
        ):  # Cancelled during a call, whose worker may have died.
            record, _ = await self.store.records.apply(
                record, lambda r: lifecycle.expire_lease(r, self.clock.now())
            )
        return record

    async def _prepare(self, attempt: Attempt) -> PreparedRequest:
        record, job = attempt.record, attempt.job
        await self.snapshot.load(record.batch_id)
        self.route.check_may_run(attempt, attempt.plan.model)
        if record.expired_leases + bool(record.lease) >= MAX_EXPIRED_LEASES:
            raise TaskFailed("timeout", KILLS_WORKERS)
        await rehearse(job, record, self.config.queue.visibility)
        operation = self.operations[record.task.operation]
        if operation.runs_user_code or record.lease or record.expired_leases:
            await self.route.claim(attempt)  # What follows may kill the worker, and only a lease counts that.
        with job.interruptible():
            content = await attempt.held.enter_async_context(self.memory.input_of(record.task))
        request = await self.code.build(operation, content)
        model = self.config.models[request.model]
        plan = plan_for(operation, content, request, model, is_batch_line=record.is_batch_line)
        if record.plan.fingerprint not in (None, plan.fingerprint) and not record.is_corrected:
            raise TaskFailed("conflict", "The input changed after the task began. Send it under a new key.")
        attempt.plan = plan if not record.is_corrected else _corrected(record.plan, plan)

        level, settings = self.snapshot.controls.level, operation.config
        is_short = level >= Level.SHORTEN and settings.short is not None and not record.is_reply_stored
        if is_short:
            request = await self.code.build(operation, content, short=True)
        asked = request_hash(request, model) if is_short or not plan.request_hash else plan.request_hash
        share = (
            {"never": 0, "always": 1}[settings.review]
            if isinstance(settings.review, str)
            else settings.review
        )
        # The key is a hash, so the same tasks are sampled on every attempt.
        is_sampled = int(record.key[:8], 16) < share * 16**8
        needs_review = is_sampled or (settings.high_risk and self.snapshot.controls.reviews_high_risk)
        with job.interruptible():
            await attempt.held.enter_async_context(self.memory.room_for_answer(request))
        if needs_review and not await attempt.held.enter_async_context(self.review_slots.slot(job)):
            raise Blocked("held", REVIEW_HOLD)
        return PreparedRequest(
            operation, content, request, reply_id(record, asked, plan.sharing), is_short, needs_review
        )

    async def _ask(self, attempt: Attempt, prepared: PreparedRequest) -> Answered:
        """Asks the task's own model, or the operation's fallback while every endpoint of that is down."""
        request, fallback = prepared.request, prepared.operation.config.fallback
        if fallback in (None, request.model) or request.path == "embeddings":
            return await self._answer(attempt, prepared)
        assert fallback
        attempt.fallback, gate = fallback, self.gates[request.model]
        wanted = digest(prepared.reply_id, self.config.models[fallback].model)
        own, other = await asyncio.gather(*map(self.store.replies.purchase, (prepared.reply_id, wanted)))
        # A reply that either model has given stands: it is paid for, or a person must see its rejection.
        is_bound = await self._binds(attempt.record, other, replace(request, model=fallback))
        if not is_bound and (own.exists or gate.wants_calls):
            try:
                return await self._answer(attempt, prepared)
            except (CallFailed, Blocked) as cause:
                is_down = (
                    not cause.is_own if isinstance(cause, CallFailed) else cause.reason in ("busy", "held")
                )
                if not (is_down and gate.breaker_open):
                    raise
        request = await self.code.build(
            prepared.operation, prepared.content, short=prepared.is_short, model=fallback
        )
        return await self._answer(attempt, replace(prepared, request=request, reply_id=wanted))

    async def _binds(self, record: Record, purchase: Purchase, request: Request) -> bool:
        """Whether a fallback's reply is this task's answer even if its own model is back."""
        if not self._serves(purchase, record, request):
            return False
        is_own = purchase.buyer == record.key
        return purchase.is_rejected or (is_own and bool(await self.store.replies.read(purchase.reply_key)))

    async def _answer(self, attempt: Attempt, prepared: PreparedRequest) -> Answered:
        """Gets a reply and validates it, and asks for repairs as far as the operation allows."""
        operation, request, wanted = prepared.operation, prepared.request, prepared.reply_id
        repairs_left = operation.config.repairs
        while True:
            stored, key = await self._reply(attempt, request, wanted)
            reply, failure = stored.reply, stored.failure
            try:
                if failure:
                    raise InvalidOutput(failure.message)
                output = await self.code.read(operation, prepared.content, prepared.request, reply)
                break
            except InvalidOutput as invalid:
                if not failure:
                    self.store.counting.count(attempt.record, {"error/output_invalid": 1})
                if not repairs_left or (failure and not reply.repairable):
                    output, failure = (
                        reply.text or None,
                        failure or Failure("output_invalid", invalid.summary),
                    )
                    break
                request, repairs_left = operation.repair(prepared.request, reply, invalid), repairs_left - 1
                # Named after the bad reply too, or asking again for an empty answer would find that answer.
                wanted = digest(key, request_hash(request, self.config.models[request.model]))
        result = Result(
            task_id=attempt.record.task.task_id,
            output=output,
            response=None if failure else reply.body,
            request_id=reply.request_id,
            error=failure,
            needs_review=prepared.needs_review,
            shortened=prepared.is_short,
            model=stored.model,
        )
        save = self.store.results.save
        return await self._keep_trying(
            attempt.job, lambda: save(attempt.record, result, reply_key=key, was_cut=stored.was_cut)
        )

    async def _reply(self, attempt: Attempt, request: Request, wanted: str) -> tuple[StoredReply, str]:
        """The reply and its object's key. It is bought only if nobody has bought it or is buying it."""
        record, job = attempt.record, attempt.job
        async with self._alone_in_this_worker(job, wanted) as has_waited:
            # Usually nobody has, and then taking the lock is the only request that it needs to find that out.
            is_likely = has_waited or record.is_reply_stored or record.bill != NO_BILL or record.lease
            has_looked = bool(is_likely or attempt.fallback)
            purchase = await self.store.replies.purchase(wanted) if has_looked else Purchase()
            while True:
                if found := await self._follow(attempt, request, purchase):
                    return found, purchase.reply_key
                try:
                    bought, purchase = await self._buy(attempt, request, wanted, purchase)
                except (Blocked, TaskFailed) as cause:
                    # A stored reply needs no money and no key, so a lack of those must not stop its use.
                    if has_looked or (isinstance(cause, Blocked) and cause.reason != "held"):
                        raise
                    if not (purchase := await self.store.replies.purchase(wanted)).exists:
                        raise
                    bought, has_looked = None, True
                if bought:
                    return bought, purchase.reply_key

    async def _follow(self, attempt: Attempt, request: Request, purchase: Purchase) -> StoredReply | None:
        """Reads a stored reply, and waits for it while its buyer is alive."""
        record, job, pause_s = attempt.record, attempt.job, 0.1
        if not self._serves(purchase, record, request):
            return None
        is_buyer_alive = True
        while not (stored := await self.store.replies.read(purchase.reply_key)):
            if not is_buyer_alive:
                return None
            # The reply is saved before the lease ends, so one more look settles it.
            buyer = await self.store.records.get(purchase.buyer) if purchase.buyer != record.key else None
            lease = buyer and buyer.lease
            if is_buyer_alive := bool(
                lease and lease.token == purchase.lease and lease.until > self.clock.now()
            ):
                job.enter("following")
                with job.interruptible():
                    await asyncio.sleep(pause_s := min(2 * pause_s, LONGEST_FOLLOW_PAUSE_S))
        if not self._serves(stored.noted_in(purchase), record, request):
            return None
        # A task that finds its own reply after a retry or a crash has saved nothing.
        if purchase.buyer != record.key or not (record.has_paid or record.lease or record.expired_leases):
            attempt.bill = attempt.bill.plus(Bill(reused_replies=1, reused_money=stored.money))
        return stored

    def _serves(self, purchase: Purchase, record: Record, request: Request) -> bool:
        model = self.config.models[request.model]
        return purchase.serves(record, token_limit(request, model), is_local=is_local(model))

    async def _buy(
        self, attempt: Attempt, request: Request, wanted: str, seen: Purchase
    ) -> tuple[StoredReply | None, Purchase]:
        """Returns no reply if another task took the lock first."""
        record, job, replies = attempt.record, attempt.job, self.store.replies
        model, purchase, stored = self.config.models[request.model], None, None

        async def lock() -> bool:
            nonlocal purchase
            purchase = purchase or await replies.lock(
                wanted, record, job.token, seen, is_local=is_local(model)
            )
            return purchase.lease == job.token

        try:
            stored = await self.route.buy(attempt, request, lock)
        except Exception:
            if purchase and purchase.lease == job.token:
                with suppress(CloudError):  # A lock whose lease has ended is taken over anyway.
                    await replies.unlock(wanted, purchase, seen)
            raise
        assert purchase
        if stored:
            await self._keep_trying(job, lambda: replies.save(wanted, purchase, stored))
            lease = job.record.lease if job.record and job.has_lease else None
            is_late = not lease or lease.until - self.clock.now() < self.config.queue.visibility / 2
            if is_late and not stored.failure:
                await self._keep_trying(job, lambda: replies.take_back(wanted, purchase))
        return stored, purchase

    def _decide(self, attempt: Attempt, cause: Exception) -> Outcome:
        record, rng, delays_s = attempt.record, self.clock.rng, self.config.retry.delays
        match cause:
            case TaskFailed():
                return Failed(cause.failure)
            case CallFailed():
                gives_up = (
                    not cause.reply.recognised and self.snapshot.controls.level >= Level.NO_UNKNOWN_RETRIES
                )
                return after_failed_call(
                    replace(record, plan=attempt.plan),
                    cause.reply,
                    cause.failure,
                    is_own=cause.is_own,
                    now=self.clock.now(),
                    delays_s=() if gives_up else delays_s,
                    rng=rng,
                )
            case Blocked(reason="held"):
                return held(cause.hold)
            case Blocked(reason="paused" | "stopping" | "not_ours" | "crowded"):
                return Snooze()
            case CloudError() if not attempt.is_claimed:
                raise cause  # Nothing was written, and the cloud may not take a write now.
            case Blocked() | CloudError() | NewerFormat():
                return Snooze(backoff_s(record.snoozes, rng))
            case _:
                log("step_crashed", logging.ERROR, task_id=record.task.task_id, error=locate(cause))
                failure = Failure(
                    "internal_error", f"Tidegate had a fault ({locate(cause)}). Please report it."
                )
                return retry_or_fail(record, failure, delays_s, rng)

    def _check_hold(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """A task is held for a refused key only once every key of its model and its fallback is refused."""
        if not isinstance(outcome, Snooze) or outcome.hold != model_hold(attempt.plan.model):
            return outcome
        models = filter(None, (attempt.plan.model, attempt.fallback))
        if all(self.gates[model].breaker_open == "denied" for model in models):
            return outcome
        return Snooze(backoff_s(attempt.record.snoozes, self.clock.rng), outcome.failure)

    async def _complete(self, attempt: Attempt, outcome: Outcome) -> None:
        job, record, now = attempt.job, attempt.record, self.clock.now
        job.enter("saving")
        if outcome == Snooze() and not attempt.is_claimed and attempt.plan.model == record.plan.model:
            await self.scheduler.hand_back(record)
            return

        def complete(found: Record) -> Record | None:
            # Deleting another task of its pack moves its input, and the old place may be gone.
            is_moved = found.task.input_ref != attempt.record.task.input_ref and not attempt.bill.calls
            ending = Snooze() if is_moved and isinstance(outcome, Failed) else outcome
            if attempt.is_claimed:
                return lifecycle.complete(found, job.token, attempt.plan, ending, attempt.bill, now())
            return lifecycle.complete_unclaimed(found, job.ticket, attempt.plan, ending, attempt.bill, now())

        record, is_ours = await self._keep_trying(
            job, lambda: self.store.records.apply(job.record or record, complete)
        )
        job.record = record
        log(
            "attempt_ended" if is_ours else "lease_lost",
            task_id=record.task.task_id,
            batch=record.task.batch,
            state=record.state,
            error=record.error and record.error.code,
            provider_request_id=attempt.request_id,
        )
        if is_ours:
            self.scheduler.count_attempt(record, attempt.bill)
            await self.bad_answers.count(record, attempt.bill)
        await self.scheduler.follow_up(job, record)

    async def _delete(self, job: Job) -> None:
        job.enter("saving")
        await job.stop_renewing()
        await self.store.broker.delete(self.queue, job.handle)

    @asynccontextmanager
    async def _alone_in_this_worker(self, job: Job, wanted: str) -> AsyncIterator[bool]:
        """Single flight: of the tasks that want one reply, one goes ahead. Yields whether it waited."""
        has_waited = wanted in self._buying
        while other := self._buying.get(wanted):
            job.enter("following")
            with job.interruptible():
                await other.wait()
            if (await self.store.replies.purchase(wanted)).exists:
                yield True
                return
        self._buying[wanted] = done = asyncio.Event()
        try:
            yield has_waited
        finally:
            del self._buying[wanted]
            done.set()

    async def _keep_trying(self, job: Job, request: Callable[[], Awaitable[T]]) -> T:
        """A paid answer is kept through an outage for as long as the worker lives."""
        while True:
            try:
                return await request()
            except CloudError as error:
                job.enter("stuck")
                warn("save_failed", task_id=job.ticket.task_id, error=str(error))
                await asyncio.sleep(self.clock.rng.uniform(0.5, 2))


def _corrected(submitted: Plan, plan: Plan) -> Plan:
    """A task whose input a reviewer replaced is still known by what its submitter asked."""
    return replace(
        plan,
        fingerprint=submitted.fingerprint,
        prompt_hash=submitted.prompt_hash,
        request_hash=submitted.request_hash,
    )
