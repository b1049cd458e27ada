"""Routes the tasks that wait in one batch's hold: live, or into a provider batch that it prepares."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean

from tidegate import provider
from tidegate.config import Config
from tidegate.config.models import Endpoint
from tidegate.core import index_keys, lifecycle
from tidegate.core.calls import Request
from tidegate.core.clock import Clock
from tidegate.core.errors import TaskFailed
from tidegate.core.index_keys import BY_STATE
from tidegate.core.log import log
from tidegate.core.money import Spend, day_of
from tidegate.core.outcomes import provider_batch_hold, provider_batch_of, waiting_hold
from tidegate.core.record import Record
from tidegate.core.routing import CACHE_IS_CHEAPER, NO_BATCH_API, NO_TIME, WANTED_SAFETY, Timing
from tidegate.gate.budget import Budget
from tidegate.operations import Operations
from tidegate.operations.reuse import plan_for, reply_id
from tidegate.provider import batch_lines, causes
from tidegate.store import Store
from tidegate.store.batches import Batch
from tidegate.store.provider_batches import BatchLine, ProviderBatch
from tidegate.store.replies import Purchase
from tidegate.worker.code_process import CodeRunner
from tidegate.worker.job import Blocked
from tidegate.worker.memory import Memory
from tidegate.worker.route.planner import Planner, measured_latency_s, measured_output_tokens
from tidegate.worker.snapshot import Snapshot

# Far below every provider's limits, so that a function can hold a file and collect it within one run.
MAX_LINES = 5000
MAX_FILE_BYTES = 32 * 2**20
MEMORY_BYTES_PER_FILE_BYTE = 64
TASKS_AT_ONCE = 100
MAX_PILOT_CALLS = 8
# Tasks that come one by one wait this share of their spare time for others.
LINGER_SHARE = 0.02

RAN_OUT_OF_TIME = "What the provider's batch had not finished in time runs live."
LINE_NOT_TAKEN = (
    "Some requests are too large for the batch API or have fields that it refuses. They run live."
)
NO_MONEY = (
    "The budget has no room for more of the batch yet. It goes on when there is, or live when time is short."
)


@dataclass(slots=True)
class _Wanted:
    """One request, and the tasks that ask it. The first of them buys."""

    request: Request
    seen: Purchase
    worst: Spend
    records: list[Record] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Builder:
    store: Store
    config: Config
    clock: Clock
    operations: Operations
    code: CodeRunner
    budget: Budget
    snapshot: Snapshot
    memory: Memory
    planner: Planner
    worker_id: str

    async def route(self, batch_id: str, jobs: list[ProviderBatch], known: dict[str, Record]) -> float:
        """Routes up to one file's worth of tasks. Returns when to look again, or infinity if paused.

        `known` keeps the records that are left waiting, so that looking again reads only new ones.
        """
        batch, records = await asyncio.gather(
            self.store.batches.get(batch_id), self._waiting(batch_id, known)
        )
        if not records:  # The index is behind.
            return self.clock.now() + 1
        controls, groups = self.snapshot.controls, dict[tuple[str, str], list[Record]]()
        for record in records:
            if not batch.pause and not controls.pauses(record.plan.model, record.task.lane):
                groups.setdefault((record.plan.model, record.task.lane), []).append(record)
        is_full = len(records) >= MAX_LINES
        again_at = math.inf
        for group in groups.values():
            again_at = min(again_at, await self._route_group(batch, group, jobs, is_full=is_full))
        if again_at <= self.clock.now():
            known.clear()
        return again_at

    async def _waiting(self, batch_id: str, known: dict[str, Record]) -> list[Record]:
        hold = waiting_hold(batch_id)
        entries = await self.store.records.scan(BY_STATE, index_keys.held(hold), limit=MAX_LINES)
        found = await self.store.records.get_many(each.key for each in entries if each.key not in known)
        held = [record for record in found if record.hold == hold]
        for start in range(0, len(held), TASKS_AT_ONCE):
            planned = await asyncio.gather(*map(self._planned, held[start : start + TASKS_AT_ONCE]))
            known |= {record.key: record for record in planned if record}
        return sorted(
            (known[each.key] for each in entries if each.key in known), key=lambda each: each.position
        )

    async def _planned(self, record: Record) -> Record | None:
        """A producer's message says nothing of its request until that is built."""
        if record.plan.request_hash and record.plan.model in self.config.models:
            return record
        built = await self._build(record)
        return built and built[0]

    async def _build(self, record: Record) -> tuple[Record, Request] | None:
        """A task that has a fault of its own is let go, since the executor knows what to do with it."""
        try:
            operation = self.operations[record.task.operation]
            async with self.memory.input_of(record.task) as content:
                request = await self.code.build(operation, content)
                model = self.config.models[request.model]
                plan = plan_for(operation, content, request, model, is_batch_line=record.is_batch_line)
            if record.plan.fingerprint in (None, plan.fingerprint) and not record.is_corrected:
                must_think = bool(
                    record.error and record.error.message.startswith(causes.BAD_THINKING.message)
                )
                return replace(record, plan=plan), replace(request, must_think=must_think)
        except TaskFailed:
            pass
        except Blocked:  # The code has been edited, and the next worker routes the task.
            return None
        await self._move([record], None)
        return None

    async def _route_group(
        self, batch: Batch, records: list[Record], jobs: list[ProviderBatch], *, is_full: bool
    ) -> float:
        """For tasks of one model and lane."""
        now, like = self.clock.now(), _outline(records)
        endpoint = batch_lines.batch_endpoint(self.config.endpoints(like.model))
        if endpoint is None:
            return await self._go_live(records, jobs, NO_BATCH_API)
        timing, is_timed = await self.planner.timing(like, jobs), measured_latency_s(batch) is not None
        awaits_pilot = not is_timed and (not batch.pilot_at or now < batch.pilot_at + timing.min_wait_s)
        # Until the pilot has been timed, only what would be late even with instant calls goes live.
        best = await self.planner.timing(like, jobs, latency_s=0) if awaits_pilot else timing
        has_tried = any(record.history[-1].name == lifecycle.SENT_IN_BATCH for record in records)
        if urgent := [
            record for record in records if not best.can_wait(now, _needed_by(record), has_tried=has_tried)
        ]:
            return await self._go_live(urgent, jobs, RAN_OUT_OF_TIME if has_tried else NO_TIME)

        needed_by = min(map(_needed_by, records))
        starts_at = min(record.since for record in records) + _linger_s(
            batch, timing, timing.spare_s(now, needed_by)
        )
        if starts_at > now and not is_full:
            return starts_at

        sample = await asyncio.gather(*map(self._build, records[:: max(1, len(records) // 16)]))
        requests, output_tokens = [each[1] for each in sample if each], measured_output_tokens(batch)

        def is_live_cheaper(tokens: float) -> bool:
            return batch_lines.is_cache_cheaper(requests, like.lines, tokens, endpoint)

        if is_live_cheaper(like.max_tokens if output_tokens is None else output_tokens):
            return await self._go_live(records, jobs, CACHE_IS_CHEAPER)
        is_close = WANTED_SAFETY * timing.live_s > 0.1 * (needed_by - now) or not timing.can_wait(
            now, needed_by
        )
        if awaits_pilot and like.lines and (is_close or (output_tokens is None and is_live_cheaper(0))):
            return await self._pilot(batch, records, jobs, timing)
        return await self._prepare(records, jobs, endpoint, timing)

    async def _pilot(
        self, batch: Batch, records: list[Record], jobs: list[ProviderBatch], timing: Timing
    ) -> float:
        """Runs a few tasks live, where the choice depends on a call's duration or its answer's length."""
        now = self.clock.now()
        if not batch.pilot_at:
            unbought = [record for record in records if not record.is_reply_stored]
            count = min(MAX_PILOT_CALLS, math.ceil(_outline(records).lines / 200))
            await self.store.batches.update(
                records[0].batch_id, lambda old: old.model_copy(update={"pilot_at": now})
            )
            return await self._go_live(unbought[:: max(1, len(unbought) // count)][:count], jobs, None)
        return now + min(timing.poll_s, 2)

    async def _go_live(self, records: list[Record], jobs: list[ProviderBatch], notice: str | None) -> float:
        """A task whose request is in a provider batch joins that, which is then cancelled in time for it."""
        if any(job.model == records[0].plan.model for job in jobs):
            for start in range(0, len(records), TASKS_AT_ONCE):
                part = records[start : start + TASKS_AT_ONCE]
                found = await asyncio.gather(*(self._unless_bought(each, jobs) for each in part))
                await self._move(
                    [each for each, seen in zip(part, found, strict=True) if seen is not None], None
                )
        else:
            await self._move(records, None)
        if notice and any(record.task.needed_by and not record.is_reply_stored for record in records):
            await self.note(records[0].batch_id, notice)
        return self.clock.now()

    async def _unless_bought(self, record: Record, jobs: list[ProviderBatch]) -> Purchase | None:
        """The request's row if the task has to buy. Otherwise the task is sent to where its reply will be."""
        purchase = await self.store.replies.purchase(_reply_id(record))
        if not purchase.serves(record, record.plan.max_tokens, is_local=record.plan.is_local):
            return purchase
        if job_id := provider_batch_of(purchase.lease):
            job = next((each for each in jobs if each.id == job_id), None)
            job = job or await self.store.provider_batches.get(job_id)
            if job.holds_tasks:
                return None if await self._join(record, job) else purchase
        # The reply is saved before its buyer's lease ends, so the buyer is read first.
        buyer = None if job_id else await self.store.records.get(purchase.buyer)
        is_buying = bool(buyer and buyer.lease and buyer.lease.token == purchase.lease)
        if not is_buying and not await self.store.replies.read(purchase.reply_key):
            return purchase
        await self._move([record], None, is_reply_stored=True)
        return None

    async def _join(self, record: Record, job: ProviderBatch) -> bool:
        """A newcomer that is needed soon buys its own reply, and leaves the provider's batch alone."""
        needed_by, timing = (
            _needed_by(record),
            Timing(min_wait_s=self.config.models[record.plan.model].batch_min_wait),
        )
        was_in_it = job.id in record.provider_batches or record.since <= job.created_at or not needed_by
        if not was_in_it and not timing.can_wait(self.clock.now(), needed_by):
            return False
        if needed_by < job.needed_by:
            await self.store.provider_batches.bring_forward(job.id, needed_by)
        await self._move([record], provider_batch_hold(job.id))
        return True

    async def _prepare(
        self, records: list[Record], jobs: list[ProviderBatch], endpoint: Endpoint, timing: Timing
    ) -> float:
        wanted, is_short_of_money = await self._choose(records, jobs, endpoint)
        now, batch_id = self.clock.now(), records[0].batch_id
        if not wanted:
            if is_short_of_money:
                await self.note(batch_id, NO_MONEY)
            return now + timing.poll_s * is_short_of_money
        members = [record for each in wanted.values() for record in each.records]
        needed_by = min(map(_needed_by, members))
        details = {
            "id": self.clock.token(),
            "endpoint": endpoint.name,
            "account": provider.account(endpoint),
            "day": day_of(now, self.config.budget.timezone),
            "worker": self.worker_id,
            "created_at": now,
            "needed_by": needed_by,
            "cancel_at": timing.cancel_at(now, needed_by),
        }
        job = await self.store.provider_batches.create(_outline(members).model_copy(update=details))
        jobs.append(job)
        # If this stops anywhere below, the tracker finds the row still "preparing", and undoes it.
        worst = Spend(*map(sum, zip(*(each.worst for each in wanted.values()), strict=True)))
        if not await self.budget.reserve_durably(job.name, job.day, worst):
            return now + timing.poll_s
        claims = await asyncio.gather(*(self._claim(job, name, each) for name, each in wanted.items()))
        if lines := [line for line in claims if line]:
            await self.store.provider_batches.save_lines(job, lines)
            if not await self.store.provider_batches.change(job, phase="uploading", lines=len(lines)):
                await self.store.provider_batches.remove(job)
        return now

    async def _choose(
        self, records: list[Record], jobs: list[ProviderBatch], endpoint: Endpoint
    ) -> tuple[dict[str, _Wanted], bool]:
        """The requests for one file, by reply id, and whether any was left out for lack of money."""
        money = await self.budget.durable_room()
        free_bytes = min(MAX_FILE_BYTES, self.config.function.memory * 2**20 // MEMORY_BYTES_PER_FILE_BYTE)
        free_inputs, kind, is_short_of_money = batch_lines.MAX_INPUTS, None, False
        wanted: dict[str, _Wanted] = {}
        for start in range(0, len(records), TASKS_AT_ONCE):
            if min(free_bytes, free_inputs) <= 0 or is_short_of_money:
                break
            part = (self._to_buy(record, jobs) for record in records[start : start + TASKS_AT_ONCE])
            for record, request, seen in filter(None, await asyncio.gather(*part)):
                if (name := _reply_id(record)) not in wanted:
                    if (line := batch_lines.encode_line(name, request, endpoint)) is None:
                        await self._go_live([record], [], LINE_NOT_TAKEN)
                        continue
                    own_kind, inputs = (
                        batch_lines.file_kind(request, endpoint),
                        batch_lines.input_count(request),
                    )
                    if own_kind != (kind := kind or own_kind) or min(free_bytes, free_inputs) <= 0:
                        continue
                    most = batch_lines.worst_batch_cost(provider.estimate(request, endpoint).worst, endpoint)
                    if not money.covers(worst := Spend(most, int(not record.has_paid))):
                        is_short_of_money = True
                        continue
                    money, free_bytes, free_inputs = (
                        money.minus(worst),
                        free_bytes - len(line),
                        free_inputs - inputs,
                    )
                    wanted[name] = _Wanted(request, seen, worst)
                wanted[name].records.append(record)
        return wanted, is_short_of_money

    async def _to_buy(
        self, record: Record, jobs: list[ProviderBatch]
    ) -> tuple[Record, Request, Purchase] | None:
        if not (built := await self._build(record)):
            return None
        seen = await self._unless_bought(built[0], jobs)
        return None if seen is None else (*built, seen)

    async def _claim(self, job: ProviderBatch, name: str, wanted: _Wanted) -> BatchLine | None:
        hold, buyer, others = provider_batch_hold(job.id), wanted.records[0], wanted.records[1:]
        purchase = await self.store.replies.lock(name, buyer, hold, wanted.seen, is_local=buyer.plan.is_local)
        if (purchase.lease, purchase.buyer) != (hold, buyer.key):
            return None
        if not await self._move([buyer], hold, buys_in=job.id):
            await self.store.replies.unlock(name, purchase, wanted.seen)
            return None
        await self._move(others, hold)
        return BatchLine(
            reply_id=name, request=wanted.request, purchase=purchase, replaced=wanted.seen, worst=wanted.worst
        )

    async def _move(
        self,
        records: Iterable[Record],
        hold: str | None,
        *,
        buys_in: str | None = None,
        is_reply_stored: bool = False,
    ) -> int:
        """Moves each task that is still as it was read. Returns how many."""

        async def move(record: Record) -> bool:
            def transition(found: Record) -> Record | None:
                if (found.hold, found.ticket_seq, found.task) != (
                    record.hold,
                    record.ticket_seq,
                    record.task,
                ):
                    return None
                planned = replace(found, plan=record.plan)
                return lifecycle.reroute(
                    planned, hold, self.clock.now(), buys_in=buys_in, is_reply_stored=is_reply_stored
                )

            return (await self.store.records.apply(record, transition))[1]

        return sum(await asyncio.gather(*map(move, records)))

    async def note(self, batch_id: str, notice: str) -> None:
        def change(batch: Batch) -> Batch:
            if batch.route_notice == notice or not batch.exists:
                return batch
            log("route_notice", batch=batch.name, notice=notice)
            return batch.model_copy(update={"route_notice": notice})

        await self.store.batches.update(batch_id, change)


def _linger_s(batch: Batch, timing: Timing, spare_s: float) -> float:
    """How long to wait for more tasks. A file has none to come, while producers may go on all day."""
    most_s = timing.min_wait_s
    if batch.settings and batch.is_sealed:
        most_s = timing.poll_s if batch.rows is None else 0
    return min(most_s, LINGER_SHARE * spare_s, spare_s - timing.min_wait_s - timing.poll_s)


def _reply_id(record: Record) -> str:
    return reply_id(record, record.plan.request_hash or "", record.plan.sharing)


def _needed_by(record: Record) -> float:
    """A task that was submitted again without a time is needed at once."""
    task = record.task
    return min(each.timestamp() for each in (task.needed_by, task.deadline) if each) if task.needed_by else 0


def _outline(records: list[Record]) -> ProviderBatch:
    """The provider batch that these tasks would make."""
    return ProviderBatch(
        batch_id=records[0].batch_id,
        model=records[0].plan.model,
        lane=records[0].task.lane,
        lines=len({_reply_id(record) for record in records if not record.is_reply_stored}),
        tasks=len(records),
        tokens=fmean(record.plan.input_tokens for record in records),
        max_tokens=max(record.plan.max_tokens for record in records),
    )
