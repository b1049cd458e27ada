"""Runs a worker in this process, against the real providers, and follows edits of its settings."""

import asyncio
import signal
import threading
from contextlib import aclosing
from dataclasses import replace

from tidegate import provider
from tidegate.cloud.ports import Cloud
from tidegate.core.clock import Clock
from tidegate.core.errors import ConfigError
from tidegate.core.log import warn
from tidegate.operations.project import Project
from tidegate.worker.background import Flag
from tidegate.worker.code_process import CodeProcess
from tidegate.worker.worker import RunOptions, RunResult, Worker

LOOK_AGAIN_S = 1


async def run_worker(cloud: Cloud, project: Project, options: RunOptions) -> RunResult:
    """SIGTERM and Ctrl-C drain the worker, and a second one cuts its calls off.

    When the settings are edited, a new worker starts while the old one finishes its calls. The function is
    invoked again instead.
    """
    provider.require_keys(project.config)
    workers: list[Worker] = []
    runs: list[asyncio.Task[RunResult]] = []
    stopping = Flag()

    def stop() -> None:
        stopping.set()
        for worker in workers:
            worker.stop()

    async def run(project: Project, has_stopped_taking: Flag) -> RunResult:
        try:
            async with provider.Models() as models, aclosing(CodeProcess(project)) as code:
                workers.append(worker := Worker(cloud, project, models, options, Clock(), code=code))
                worker.on_leaving.append(has_stopped_taking.set)
                return await worker.run()
        finally:
            has_stopped_taking.set()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
    following: Project | None = project
    while following:
        runs.append(asyncio.create_task(run(following, has_left := Flag())))
        await has_left.wait(None)
        following = await _edited(following, stopping) if not options.is_function else None
    results = await asyncio.gather(*runs)
    return replace(results[-1], finished=sum(result.finished for result in results))


async def _edited(project: Project, stopping: Flag) -> Project | None:
    """The edited settings, once they are valid. None if there is no edit, or the worker is to stop."""
    told = ""
    while project.is_outdated and not stopping.is_set:
        try:
            edited = project.current()
            provider.require_keys(edited.config)
        except ConfigError as error:
            if told != str(error):
                warn("settings_faulty", error=(told := str(error)))
            await stopping.wait(LOOK_AGAIN_S)
        else:
            return edited
    return None
