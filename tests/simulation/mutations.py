"""Deliberate bugs. Each shows that a checker can fail."""

from tidegate.client.admin import Admin
from tidegate.core import lifecycle
from tidegate.deletion import Eraser
from tidegate.deletion.answers import AnswerEraser
from tidegate.gate.budget import Budget, Reservation
from tidegate.store.recount import Recount
from tidegate.store.replies import Purchase
from tidegate.worker.executor import Executor
from tidegate.worker.live_route import LiveRoute


def remove_the_fence(patch):
    complete = lifecycle.complete

    def complete_any(record, token, *rest):
        return complete(record, record.lease.token if record.lease else token, *rest)

    patch.setattr(lifecycle, "complete", complete_any)


def delete_before_saving(patch):
    keep_trying = Executor._keep_trying

    async def delete_first(self, job, request):
        await self._delete(job)
        return await keep_trying(self, job, request)

    patch.setattr(Executor, "_keep_trying", delete_first)


def send_no_successor(patch):
    patch.setattr(lifecycle, "needs_successor", lambda *_: False)


def skip_the_reservation(patch):
    async def reserve(_, worst):
        return Reservation(worst)

    patch.setattr(Budget, "reserve", reserve)


def forget_stored_replies(patch):
    patch.setattr(Purchase, "serves", lambda *_, **__: False)


def return_before_workers_know(patch):
    patch.setattr(Admin, "_wait_for_workers", _do_nothing)


def run_batches_with_any_settings(patch):
    patch.setattr("tidegate.store.fleet.Member.may_run", lambda *_: True)


def skip_the_recount(patch):
    patch.setattr(Recount, "_batch", _report_success)


def never_blame_a_row(patch):
    patch.setattr(LiveRoute, "_is_own_fault", _do_nothing)


def always_blame_the_row(patch):
    patch.setattr(LiveRoute, "_is_own_fault", _report_success)


def leave_the_packs(patch):
    patch.setattr(Eraser, "_erase_packs", _do_nothing)


def delete_shared_replies(patch):
    patch.setattr(AnswerEraser, "release", _do_nothing)


async def _report_success(*_):
    return True


async def _do_nothing(*_):
    pass
