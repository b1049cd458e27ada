"""Waits for a batch. Shows its progress, its alerts and what holds it up, and decides when to give up."""

import math
import sys
import time
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tidegate import provider
from tidegate.cli.common import Exit, notice
from tidegate.cli.status_view import describe_route
from tidegate.client import BatchInfo, Client
from tidegate.client.session import local_disk_is_full
from tidegate.core.errors import ConfigError, TidegateError
from tidegate.core.wording import amount, duration
from tidegate.operations.project import Project

if TYPE_CHECKING:
    from tidegate.cli.run import WorkerPool

LOOK_S = 0.25
STATUS_EVERY_S = 5
REPEAT_AFTER_S = 60
# Workers that exit with work left are started again, this many times unless a task ends meanwhile.
MAX_RESTARTS = 3
RESTART_AFTER_S = 5

# How long to wait while no task ends: for a person, for an edit to be finished, and for a service.
PERSON_S, EDIT_S, SERVICE_S = 10, 60, 1800
SERVICE_IS_DOWN = ("outage", "throttled", "no_worker")
WORK_IS_MOVING = ("idle", "none", "calling", "unknown", "review", "rpm", "tpm", "concurrency", "workers")


class Obstacle(NamedTuple):
    code: str
    text: str  # The cause and the fix.
    limit_s: float = math.inf


def wait_for_batch(client: Client, batch: str, pool: "WorkerPool") -> str | None:
    """Returns None once the batch has finished, or else why it cannot and what to do."""
    if client.is_finished(batch):
        return None
    client.close_breakers()
    columns = BarColumn(), TextColumn("{task.description}{task.fields[left]}")
    with Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty()) as bar:
        return _Watcher(client, batch, pool, bar).follow()


class _Watcher:
    def __init__(self, client: Client, batch: str, pool: "WorkerPool", bar: Progress) -> None:
        self._client, self._batch, self._pool, self._bar = client, batch, pool, bar
        self._bar_id = bar.add_task("", left="")
        self._project = Project.load(client.config.path)
        self._ended = self._starts = 0
        self._began_at = time.time()
        self._obstacle: Obstacle | None = None
        self._started_at = self._stalled_at = self._status_at = time.monotonic()
        self._told: dict[object, float] = {}

    def follow(self) -> str | None:
        while not self._client.is_finished(self._batch):
            info = self._client.batch(self._batch)
            self._show(info)
            if info.pause:
                self._tell_status()
                return f"Batch {self._batch} is paused. {info.pause.message}"
            if self._pool.size and not self._pool.is_working and (cause := self._restart_workers()):
                return cause
            if time.monotonic() - self._status_at >= STATUS_EVERY_S:
                obstacle = self._tell_status()
                if obstacle and time.monotonic() - self._stalled_at >= obstacle.limit_s:
                    return obstacle.text
            time.sleep(LOOK_S)
        self._show(self._client.batch(self._batch))
        return None

    def _restart_workers(self) -> str | None:
        """Returns the cause if new workers could do nothing either."""
        if Exit.BLOCKED in self._pool.exit_codes:
            cause = self._client.status(self._batch).bottleneck
            if cause.needs_person or self._starts > MAX_RESTARTS:
                return f"{cause.message} {cause.advice}"
        if self._starts > MAX_RESTARTS:
            raise TidegateError(
                f"The workers keep stopping. See {self._pool.log_path}, then run this again to resume."
            )
        # Workers that found nothing to do may be ahead of an index, which then needs time to catch up.
        if self._pool.exit_codes != {Exit.OK} or time.monotonic() - self._started_at >= RESTART_AFTER_S:
            self._starts, self._started_at = self._starts + 1, time.monotonic()
            self._pool.start()
        return None

    def _show(self, info: BatchInfo) -> None:
        counts = info.counts
        ended = max(0, info.total - counts["waiting"] - counts["running"])
        if ended != self._ended:
            self._ended, self._starts, self._stalled_at = ended, 0, time.monotonic()
        text = (
            f"{ended:,}/{info.total:,} done, {counts['review']:,} for review, {counts['failed']:,} failed, "
            f"spent {amount(info.cost)}"
        )
        self._bar.update(self._bar_id, total=info.total, completed=ended, description=text)

    def _tell_status(self) -> Obstacle | None:
        status, self._status_at = self._client.status(self._batch), time.monotonic()
        left = f", {duration(status.drain_s)} left" if status.drain_s else ""
        self._bar.update(self._bar_id, left=left)
        if self._bar.disable:
            line = self._bar.tasks[0].description
            self._tell(line, line + left)
        if route := ", ".join(describe_route(status)):
            self._tell(("route", status.route and status.route.notice), f"Batch API: {route}")
        for alert in status.alerts:
            # Earlier failures may be the very ones that this run repairs.
            if alert.code != "failure_rate" or alert.since >= self._began_at:
                self._tell((alert.code, alert.subject, alert.since), f"Alert: {alert.message}", math.inf)
        cause, obstacle = status.bottleneck, self._full_disk() or self._faulty_edit()
        is_starting = self._pool.size and cause.code == "no_worker"
        if not obstacle and cause.code not in WORK_IS_MOVING and not is_starting:
            limit_s = SERVICE_S if cause.code in SERVICE_IS_DOWN else math.inf
            # Local workers exit when they need a person, which is surer than this report.
            if cause.needs_person and not status.running and not self._pool.size:
                limit_s = PERSON_S
            obstacle = Obstacle(cause.code, f"{cause.message} {cause.advice}", limit_s)
        if not obstacle or not self._obstacle or obstacle.limit_s != self._obstacle.limit_s:
            self._stalled_at = time.monotonic()
        if obstacle:
            self._tell(obstacle.code, obstacle.text)
        self._obstacle = obstacle
        return obstacle

    def _full_disk(self) -> Obstacle | None:
        """The local cloud can still be read then, so nothing in its status says why no task ends."""
        if local_disk_is_full(self._client.config):
            text = "The disk that holds .tidegate is full. Free some space, and the work goes on."
            return Obstacle("disk", text, SERVICE_S)
        return None

    def _faulty_edit(self) -> Obstacle | None:
        """Local workers take no work while the settings cannot be used."""
        if self._pool.size:
            try:
                self._project = self._project.current()
                provider.require_keys(self._project.config)
            except ConfigError as error:
                return Obstacle("settings", f"The edited settings cannot be used. {error}", EDIT_S)
        return None

    def _tell(self, subject: object, text: str, repeat_after_s: float = REPEAT_AFTER_S) -> None:
        now = time.monotonic()
        if subject not in self._told or now - self._told[subject] >= repeat_after_s:
            self._told[subject] = now
            notice(text)
