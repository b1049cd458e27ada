"""What is stored about a task: its record in Tablestore, and its result."""

from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import lru_cache
from typing import Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, Field

from tidegate.core.errors import Failure
from tidegate.core.layout import PACKS_PREFIX, PUSHED_PREFIX, SET_ASIDE_PREFIX
from tidegate.core.messages import Task, Ticket
from tidegate.core.names import digest

State = Literal[
    "waiting",  # It runs when its turn comes.
    "running",  # A worker holds its lease.
    "review",  # A person must decide.
    "succeeded",
    "failed",
    "cancelled",
    "skipped",  # A row of a file that cannot be asked.
]
STATES: tuple[State, ...] = get_args(State)

# Which equal requests get the same reply: all of them, those of one batch, or none.
Sharing = Literal["all", "batch", "none"]


class Result(BaseModel, frozen=True, defer_build=True):
    """A task's answer. With an error, `output` is the faulty text, kept for the reviewer."""

    version: Literal[1, 2] = 2
    task_id: str
    output: Any = Field(default=None, repr=False)
    response: dict[str, Any] | None = Field(default=None, repr=False)
    request_id: str | None = None
    error: Failure | None = None
    needs_review: bool = False
    shortened: bool = False
    model: str | None = None  # The provider's name for the model that answered.
    # Only as stored: `output` is left out, being the response's one vector or its list of them.
    # If `response` is left out too, it is that of the task's own stored reply.
    embedding: Literal["one", "list"] | None = None


class Bill(NamedTuple):
    """What calls have cost. Money is in billionths of the prices' currency."""

    calls: int = 0
    billed_calls: int = 0  # Those that were, or may have been, charged for.
    input_tokens: int = 0
    output_tokens: int = 0
    money: int = 0
    possibly_billed_calls: int = 0  # Calls whose usage is unknown.
    possibly_billed_money: int = 0  # Their worst case.
    reused_replies: int = 0  # Stored replies that were used in place of a call.
    reused_money: int = 0  # What those replies cost when they were bought.
    batch_calls: int = 0  # The billed calls that were lines of a provider's batch.
    batch_saving: int = 0  # What those would have cost more as live calls.
    cache_saving: int = 0  # What live calls would have cost more without the provider's cache.

    def plus(self, other: "Bill") -> "Bill":
        return Bill(*map(sum, zip(self, other, strict=True)))

    def minus(self, other: "Bill") -> "Bill":
        return Bill(*(own - less for own, less in zip(self, other, strict=True)))


NO_BILL = Bill()


class Event(NamedTuple):
    at: float
    name: str
    detail: str = ""


class Decision(BaseModel, frozen=True, defer_build=True):
    verdict: Literal["approved", "rejected", "retried"]
    by: str
    at: float
    note: str = ""


class Reviewed(NamedTuple):
    """A reviewer's last word on the answer to one request."""

    decision: Decision
    result_key: str | None  # What was approved.


class Announcement(NamedTuple):
    """What is left of telling the `[[notify]]` channels that a task or a batch has finished."""

    due_at: float
    tries: int = 0
    delivered: tuple[str, ...] = ()  # The channels that have taken it.


class BeforeDecision(NamedTuple):
    """What a reviewer's decision replaced, kept so that it can be undone."""

    since: float
    error: Failure | None
    result: Result | None  # None if it is large, or if the decision kept it.
    result_key: str | None
    decision: Decision | None
    attempts: int
    has_paid: bool
    fresh: str | None
    was_cut: bool
    was_shortened: bool


class Lease(NamedTuple):
    """A worker's right to end an attempt. The token fences out a worker that has lost it."""

    token: str
    until: float
    bill: Bill = NO_BILL  # Added to the task's bill if the lease expires.


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """What a task asks, as hashes. A field is empty until somebody has built the request."""

    model: str = ""  # A name under [models].
    fingerprint: str | None = None  # The operation's name and the input.
    config_hash: str | None = None  # The operation's and the model's settings.
    prompt_hash: str | None = None  # The text that the model reads, whichever model that is.
    request_hash: str | None = None  # The whole request, apart from its output limit.
    sharing: Sharing | None = None
    max_tokens: int = 0
    input_tokens: int = 0  # An estimate.
    # The model has an address on this machine. That may be a mock, whose answers are not the hosted model's.
    is_local: bool = False

    def stood_in_for(self, later: "Plan") -> bool:
        return self.is_local and not later.is_local

    def shares_reply_with(self, later: "Plan") -> bool:
        return self.request_hash == later.request_hash and not self.stood_in_for(later)


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """The authority on one task. Only the functions in `lifecycle` change it."""

    key: str
    rev: str = ""  # Names the write that made this version.
    task: Task
    position: int  # Orders the tasks of a batch.
    plan: Plan = Plan()
    withdrawn: bool = False  # It is not, or is no longer, one of its batch's rows.

    state: State = "waiting"
    since: float  # When it was accepted or restarted, or else when it ended.
    due_at: float  # When it may next run.
    hold: str | None = None  # What must clear before it can run.
    lease: Lease | None = None  # Outlasts a cancel or a restart until the call in flight has ended.
    ticket_seq: int = 0  # Tells the current ticket from older ones.
    has_ticket: bool = False  # A ticket for `due_at` has been sent, so the scheduler need not send one.
    keeps_ticket: bool = False  # It came as a message, and is never without one until it ends.
    needs_notice: bool = False  # Its failure has yet to be sent to the failed queue.
    announcement: Announcement | None = None

    attempts: int = 0
    snoozes: int = 0  # Waits that used no attempt.
    doubted_since: float | None = None  # Since when it has been throttled while other calls were not.
    expired_leases: int = 0
    has_paid: bool = False  # Since it was accepted or restarted. `budget.daily_tasks` counts it once.
    bill: Bill = NO_BILL
    provider_batches: tuple[str, ...] = ()  # Those in which it bought a line that is not yet on its bill.
    error: Failure | None = None
    history: tuple[Event, ...] = ()

    is_batch_line: bool = False  # A line in the providers' batch form, which asks for a sample of its own.
    sample: str | None = None  # Names its own sample, where it has one. By default its key does.
    fresh: str | None = None  # Only a reply bought under this token will do.
    is_reply_stored: bool = False  # As its submitter found. It then needs no quota.
    duplicate_of: str | None = None  # The task that came first with the same idempotency key and content.

    result: Result | None = None  # A small result is kept here, so an export reads 100 in a request.
    result_key: str | None = None  # The object of a large or approved result, or else of the reply.
    v1_objects: tuple[str, ...] = ()  # Its results from format version 1, which are outside its folder.
    was_cut: bool = False  # At `max_tokens`.
    was_shortened: bool = False  # Under overload.

    decision: Decision | None = None
    before_decision: BeforeDecision | None = None  # While `decision` can be undone.
    reviewed: dict[str, Reviewed] = field(default_factory=dict)  # By request hash.
    is_corrected: bool = False  # A reviewer replaced the input, so it no longer matches the fingerprint.
    first_input_ref: str | None = None  # Where the input was at first, if it has been replaced or moved.

    # "begun": hidden, while what it wrote is erased. "done": a tombstone, which stops a late duplicate.
    deletion: Literal["begun", "done"] | None = None

    @property
    def has_ended(self) -> bool:
        return self.withdrawn or not (self.is_open or self.state == "review")

    @property
    def came_as_message(self) -> bool:
        """The client puts its inputs in packs, and sends no message that could come twice."""
        return not self._first_input_key.startswith(PACKS_PREFIX)

    @property
    def has_producer_input(self) -> bool:
        return not self._first_input_key.startswith((PACKS_PREFIX, PUSHED_PREFIX, SET_ASIDE_PREFIX))

    @property
    def _first_input_key(self) -> str:
        return (self.first_input_ref or self.task.input_ref).split("/", 3)[-1]

    @property
    def is_open(self) -> bool:
        return self.state in ("waiting", "running")

    @property
    def batch_id(self) -> str:
        """Tasks without a batch are grouped by the UTC day on which they came."""
        return batch_id(self.task.batch) if self.task.batch else _day_id(self.position // 86_400_000_000)

    @property
    def ticket(self) -> Ticket:
        return Ticket(
            ticket_version=1,
            key=self.key,
            serial=self.ticket_seq,
            task_id=self.task.task_id,
            idempotency_key=self.task.idempotency_key,
        )


@lru_cache(maxsize=4096)
def batch_id(name: str) -> str:
    """Stands for a batch in keys, so that no name can steer one."""
    return digest(name)[:16]


@lru_cache(maxsize=64)
def _day_id(day: int) -> str:
    return f"day{datetime.fromtimestamp(86_400 * day, timezone.utc):%Y%m%d}"
