"""What `tidegate run` does: submit, work, wait and export. An interrupt at any step pauses the batch."""

import asyncio
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from tidegate.cli.common import Exit, notice
from tidegate.cli.progress import wait_for_batch
from tidegate.cli.summaries import RunCost, tell_preview
from tidegate.client import BatchInfo, Client, Preview
from tidegate.client.session import local_cloud_has_stopped
from tidegate.cloud.ports import CloudError
from tidegate.config import Config
from tidegate.core.errors import NotFound

# At a terminal, the time to press Ctrl-C before finished answers are replaced.
WARNING_S = 5
LINES_AT_PROVIDER = (
    "Its batch at the provider is being cancelled. What that had finished is paid for, and the next run "
    "collects it and adds it to the cost."
)


@dataclass(frozen=True, slots=True)
class FileResult:
    counts: Counter[str]
    cost: RunCost
    blocked_by: str | None  # The cause and the fix, if work is left.


def run_file(
    client: Client, file: Path, output: Path, *, batch: str, workers: int, options: dict[str, Any]
) -> FileResult:
    """`options` are those of `submit_file`."""
    pool, is_submitting = WorkerPool(client.config, batch, workers), threading.Event()

    def on_preview(preview: Preview) -> None:
        tell_preview(batch, preview)
        if preview.replaced.keys() & {"prompt", "model"} and sys.stderr.isatty():
            notice(f"Starting in {WARNING_S} s. Ctrl-C stops with nothing changed.")
            if is_interrupted.wait(WARNING_S):
                raise asyncio.CancelledError
        is_submitting.set()

    with _interrupts(on_second=pool.cut_off) as is_interrupted:
        before = None
        try:
            before = _batch_or_none(client, batch)
            submission = client.submit_file(file, batch=batch, on_preview=on_preview, **options)
            blocked_by = wait_for_batch(client, batch, pool)
            pool.stop()
            counts = client.export(batch, output, checksum=submission.checksum)
            return FileResult(counts, RunCost.between(before, client.batch(batch)), blocked_by)
        except (KeyboardInterrupt, OSError):
            if not is_interrupted.is_set():  # After an interrupt, an OSError is from a closed terminal.
                raise
            pool.ask_to_stop()
            _pause(client, batch, file, is_submitting=is_submitting.is_set())
            if pool.is_working:
                notice("Letting the calls in flight finish. Ctrl-C again gives them up.")
                pool.stop()
                notice(str(RunCost.between(before, client.batch(batch))))
            raise typer.Exit(Exit.INTERRUPTED) from None
        except CloudError as error:
            if local_cloud_has_stopped(client.config):
                pool.kill()  # They would wait for ever to save their answers.
            elif pool.is_working:
                notice(f"{error} Waiting for the workers to save their answers. Ctrl-C gives those up.")
            raise
        finally:
            pool.stop()


def _batch_or_none(client: Client, batch: str) -> BatchInfo | None:
    try:
        return client.batch(batch)
    except NotFound:
        return None


def _pause(client: Client, batch: str, file: Path, *, is_submitting: bool) -> None:
    try:
        found = _batch_or_none(client, batch)
        # Until the file has been compared with it, the batch may be another file's.
        is_going_on = found and found.finished_at is None and str(file.resolve()) in found.source_paths
        if found is None or not (is_submitting or is_going_on):
            notice("Interrupted. Nothing was queued.")
        elif found.finished_at is not None:
            notice(f"Interrupted. Batch {batch} has nothing left to run.")
        else:
            client.pause(batch=batch, until_submitted=True)
            notice(f"Interrupted. Batch {batch} is paused, and buys nothing more. Run this again to resume.")
            if (route := client.status(batch).route) and route.provider_batches:
                notice(LINES_AT_PROVIDER)
    except CloudError as error:
        notice(f"Interrupted, but batch {batch} could not be paused. {error} See `tidegate pause --help`.")


@contextmanager
def _interrupts(on_second: Callable[[], None]) -> Iterator[threading.Event]:
    """Treats SIGTERM and a closed terminal as Ctrl-C, and yields an event that the first one sets.

    The second raises no KeyboardInterrupt, so that a double press cannot cut the pause short.
    """
    is_interrupted, count = threading.Event(), 0

    def interrupt(*_: object) -> None:
        nonlocal count
        count += 1
        is_interrupted.set()
        if count != 2:
            raise KeyboardInterrupt
        on_second()

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = {n: signal.signal(n, interrupt) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield is_interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class WorkerPool:
    """Worker processes for one batch. If this process dies, they pause the batch and exit."""

    def __init__(self, config: Config, batch: str, size: int) -> None:
        self.size = size
        self.log_path = config.folder / ".tidegate" / "worker.log"
        self._command = [sys.executable, "-m", "tidegate", "work", "--until-idle", "--with-parent"]
        self._command += [f"--batch={batch}", f"--config={config.path}"]
        self._workers: list[subprocess.Popen[bytes]] = []

    @property
    def is_working(self) -> bool:
        return any(worker.poll() is None for worker in self._workers)

    @property
    def exit_codes(self) -> set[int]:
        return {worker.returncode for worker in self._workers}

    def start(self) -> None:
        self.stop()
        self.log_path.parent.mkdir(exist_ok=True)
        with self.log_path.open("ab" if self._workers else "wb") as log:
            self._workers = []
            for _ in range(self.size):
                worker = subprocess.Popen(
                    self._command,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,  # What users' code prints may hold their data.
                    stderr=log,
                    cwd=self.log_path.parent,  # No file of the user's can shadow a module there.
                    start_new_session=True,  # Ctrl-C reaches only this process.
                )
                self._workers.append(worker)

    def ask_to_stop(self) -> None:
        """A byte on its input stops a worker. If the input ends without one, this process has died."""
        for worker in self._workers:
            if worker.stdin and not worker.stdin.closed:
                with suppress(BrokenPipeError), worker.stdin:
                    worker.stdin.write(b"\n")

    def stop(self) -> None:
        """Waits for the calls in flight."""
        self.ask_to_stop()
        try:
            for worker in self._workers:
                worker.wait()
        except KeyboardInterrupt:
            self.cut_off()
            raise

    def cut_off(self) -> None:
        """Makes workers that are stopping give up their calls."""
        for worker in self._workers:
            worker.terminate()

    def kill(self) -> None:
        for worker in self._workers:
            worker.kill()
