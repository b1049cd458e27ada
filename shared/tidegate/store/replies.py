"""Replies, each bought once.

A request has one row, which names the task that buys its reply and the object that the reply goes to. The row
is written before the call, so it is also the lock that keeps the rest of the fleet from making the same call.
"""

from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from tidegate.cloud.ports import Objects
from tidegate.core.calls import Reply, Usage
from tidegate.core.clock import Clock
from tidegate.core.errors import Failure, NewerFormat
from tidegate.core.format_v1 import was_cut
from tidegate.core.layout import RESULTS_PREFIX
from tidegate.core.limits import MAX_REPLY_BYTES
from tidegate.core.record import Record, Result
from tidegate.store.documents import Document, Documents
from tidegate.store.results import MAX_OBJECT_BYTES, folder_of
from tidegate.store.retrying import retrying
from tidegate.store.vectors import pack_vectors, unpack_vectors

PREFIX = "requests/"


class Purchase(Document):
    """One request's row. It is deleted if its buyer gives up without a reply."""

    buyer: str = ""  # The key of a record.
    lease: str = ""  # Under which the buyer calls.
    reply_key: str = ""
    fresh: str | None = None
    is_local: bool = False  # As in `Plan`.
    # These two are noted after the call, so that a submitter can judge the reply without reading it.
    cut_at: int | None = None
    is_rejected: bool = False

    def serves(self, record: Record, max_tokens: int, *, is_local: bool) -> bool:
        """Whether the reply will do for a task, which may want a newer, a longer or a hosted model's."""
        if self.is_rejected and record.decision is None:
            return True  # Only a reviewer may send it again.
        is_long_enough = self.cut_at is None or self.cut_at >= max_tokens
        is_stand_in = self.is_local and not is_local
        return self.exists and is_long_enough and not is_stand_in and record.fresh in (None, self.fresh)


class StoredReply(BaseModel, frozen=True, defer_build=True):
    version: Literal[1] = 1
    task_id: str  # Of the buyer.
    model: str  # The provider's name for it.
    money: int = 0
    max_tokens: int = 0
    failure: Failure | None = None
    repairable: bool = False
    text: str = Field(default="", repr=False)
    response: dict[str, Any] | None = Field(default=None, repr=False)
    usage: Usage | None = None
    request_id: str | None = None

    @classmethod
    def of(cls, reply: Reply, *, task_id: str, model: str, money: int, max_tokens: int) -> "StoredReply":
        is_rejected = reply.failure is not None and reply.failure.code == "policy_rejected"
        return cls(
            task_id=task_id,
            model=model,
            money=money,
            max_tokens=max_tokens,
            failure=reply.failure,
            repairable=reply.repairable,
            text="" if is_rejected else reply.text,
            response=None if reply.failure else pack_vectors(reply.body),
            usage=reply.usage,
            request_id=reply.request_id,
        )

    @property
    def reply(self) -> Reply:
        return Reply(
            failure=self.failure,
            repairable=self.repairable,
            text=self.text,
            body=unpack_vectors(self.response),
            usage=self.usage,
            request_id=self.request_id,
        )

    @property
    def was_cut(self) -> bool:
        return self.failure is not None and self.failure.code == "output_invalid" and not self.repairable

    def noted_in(self, purchase: Purchase) -> Purchase:
        if self.was_cut and purchase.cut_at is None:
            return purchase.model_copy(update={"cut_at": self.max_tokens})
        if self.failure and self.failure.code == "policy_rejected" and not purchase.is_rejected:
            return purchase.model_copy(update={"is_rejected": True})
        return purchase


class Replies:
    def __init__(self, documents: Documents, objects: Objects, clock: Clock) -> None:
        self._documents = documents
        self._objects = objects
        self._clock = clock

    async def purchase(self, reply_id: str) -> Purchase:
        return await self._documents.get(Purchase, PREFIX + reply_id)

    def purchases(self) -> AsyncIterator[tuple[str, Purchase]]:
        return self._documents.scan(Purchase, PREFIX)

    async def forget(self, reply_id: str, purchase: Purchase) -> None:
        await self._documents.delete(PREFIX + reply_id, purchase)

    async def hand_over(self, reply_id: str, key: str, heir: Record) -> str | None:
        """Copies a reply into the folder of a task that shared it. Returns the copy's key."""
        if (stored := await self.read(key)) is None:
            return None
        copy = f"{folder_of(heir)}{reply_id}-{self._clock.token()}.json"
        data = stored.model_copy(update={"task_id": heir.task.task_id}).model_dump_json().encode()
        await retrying(lambda: self._objects.create(copy, data), self._clock.rng)
        moved = {"buyer": heir.key, "lease": "", "reply_key": copy}
        await self._documents.update(
            Purchase,
            PREFIX + reply_id,
            lambda found: found.model_copy(update=moved) if found.reply_key == key else found,
        )
        return copy

    async def lock(
        self, reply_id: str, record: Record, lease: str, seen: Purchase, *, is_local: bool
    ) -> Purchase:
        """Makes a task the buyer, if the row is still as `seen`. Returns the row, whoever has it."""
        reply_key = f"{folder_of(record)}{reply_id}-{self._clock.token()}.json"
        ours = Purchase(
            buyer=record.key, lease=lease, reply_key=reply_key, fresh=record.fresh, is_local=is_local
        )

        def take(found: Purchase) -> Purchase:
            return ours if found.reply_key in ("", seen.reply_key) else found

        return await self._documents.update(Purchase, PREFIX + reply_id, take, guess=seen)

    async def enter(self, reply_id: str, purchase: Purchase) -> None:
        """For a reply that is in the bucket already. One that was entered earlier stays."""
        await self._documents.update(
            Purchase, PREFIX + reply_id, lambda found: found if found.exists else purchase, guess=Purchase()
        )

    async def unlock(self, reply_id: str, purchase: Purchase, replaced: Purchase) -> None:
        """For a buyer that got no reply. One that it meant to replace is found again."""
        if not replaced.exists:
            await self._documents.delete(PREFIX + reply_id, purchase)
            return
        await self._documents.update(
            Purchase,
            PREFIX + reply_id,
            lambda found: replaced if found.reply_key == purchase.reply_key else found,
            guess=purchase,
        )

    async def save(self, reply_id: str, purchase: Purchase, stored: StoredReply) -> None:
        data = stored.model_dump_json().encode()
        await retrying(lambda: self._objects.create(purchase.reply_key, data), self._clock.rng)
        await self._documents.update(
            Purchase,
            PREFIX + reply_id,
            lambda found: stored.noted_in(found) if found.reply_key == purchase.reply_key else found,
            guess=purchase,
        )

    async def take_back(self, reply_id: str, purchase: Purchase) -> None:
        """For a reply that was saved late. It replaces that of a later buyer who has saved none yet."""
        taken = await self.purchase(reply_id)
        is_rival = taken.exists and taken.reply_key != purchase.reply_key and taken.fresh == purchase.fresh
        if is_rival and not await self.read(taken.reply_key):
            await self._documents.update(
                Purchase,
                PREFIX + reply_id,
                lambda found: purchase if found.reply_key == taken.reply_key else found,
                guess=taken,
            )

    async def read(self, key: str) -> StoredReply | None:
        data = await retrying(lambda: self._objects.get(key, MAX_OBJECT_BYTES), self._clock.rng)
        try:
            if data is not None and "/" not in key.removeprefix(RESULTS_PREFIX):
                return _from_v1(Result.model_validate_json(data))
            return None if data is None else StoredReply.model_validate_json(data)
        except ValidationError:
            raise NewerFormat(key) from None


def _from_v1(result: Result) -> StoredReply:
    """A result of format version 1 holds its reply. One that only failed validation is validated again."""
    error = result.error
    is_whole = error is None or (error.code == "output_invalid" and not was_cut(error.message))
    return StoredReply(
        task_id=result.task_id,
        model="",
        max_tokens=MAX_REPLY_BYTES,  # Its request's row says where it was cut.
        failure=None if is_whole else error,
        text=result.output if isinstance(result.output, str) else "",
        response=result.response,
        request_id=result.request_id,
    )
