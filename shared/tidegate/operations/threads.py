"""Runs users' code on daemon threads, with a time limit."""

import asyncio
import concurrent.futures
import ctypes
import threading
from collections.abc import Callable
from typing import TypeVar

from tidegate.cloud.threads import start_thread
from tidegate.core.errors import TaskFailed

T = TypeVar("T")

# For each operation. More threads that compute would leave the event loop too little of the interpreter.
MAX_THREADS = 16


class CodeThreads:
    """The threads of one operation. The time limit starts when the code does, not while it waits its turn."""

    def __init__(self, section: str, timeout_s: float) -> None:
        self._section = section
        self._timeout_s = timeout_s
        self._loop: asyncio.AbstractEventLoop | None = None
        self._slots = asyncio.Semaphore(MAX_THREADS)

    async def run(self, step: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._loop, self._slots = loop, asyncio.Semaphore(MAX_THREADS)
        async with self._slots:
            thread, result = start_thread(step, "tidegate-user-code")
            waiting = asyncio.wrap_future(result)
            try:
                await asyncio.wait([waiting], timeout=self._timeout_s)
            except asyncio.CancelledError:
                loop.call_later(self._timeout_s, _interrupt, thread)
                raise
            finally:
                waiting.cancel()
            return self._outcome(thread, result)

    def run_blocking(self, step: Callable[[], T]) -> T:
        thread, result = start_thread(step, "tidegate-user-code")
        thread.join(self._timeout_s)
        return self._outcome(thread, result)

    def _outcome(self, thread: threading.Thread, result: "concurrent.futures.Future[T]") -> T:
        if result.done():
            return result.result()
        _interrupt(thread)
        raise overran(self._section, self._timeout_s)


def code_fault(section: str, what: str) -> TaskFailed:
    return TaskFailed("operation_error", f"The Python code of {section} {what}, and redrive the task.")


def overran(section: str, timeout_s: float) -> TaskFailed:
    return code_fault(section, f"ran for over {timeout_s:g} s; fix it or raise code_timeout")


class CodeInterrupted(BaseException):
    """Raised inside a thread whose time is up."""


def _interrupt(thread: threading.Thread) -> None:
    """Stops a Python loop, which would use the CPU for ever. A blocked system call stays blocked."""
    if thread.ident and thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident), ctypes.py_object(CodeInterrupted)
        )
