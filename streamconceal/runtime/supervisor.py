"""Supervision of a worker process, which isolates the caller from decoder crashes on corrupt input."""

import os
import signal
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from streamconceal.errors import DecoderError
from streamconceal.runtime.child_process import CHANNEL_ERRORS, ChildProcess
from streamconceal.runtime.progress import ProgressCallback
from streamconceal.runtime.tasks import ResultT, StreamRange, Task, WarningCallback
from streamconceal.runtime.worker_process import HANG_EXIT_STATUS, POSITION_RECORD, serve_tasks

MAX_SKIPPED_RANGES = 16
"""The limit per task. The task restarts for each skipped range."""
HANG_TIMEOUT_SECONDS = 60
"""A decoder that takes longer for one packet is treated as if it had crashed."""
_MAX_RESTARTS = 2
# Other signals are sent externally, and do not implicate the picture being decoded.
_FAULT_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}


class _ChildExitError(Exception):
    def __init__(self, exit_status: int, crash_range: StreamRange | None) -> None:
        is_hang = exit_status == HANG_EXIT_STATUS
        cause = signal.strsignal(-exit_status) if exit_status < 0 else f"exit status {exit_status}"
        super().__init__(f"a decoder hung for {HANG_TIMEOUT_SECONDS} s" if is_hang else cause)
        self.crash_range = crash_range if is_hang or -exit_status in _FAULT_SIGNALS else None


class _WorkerProcess:
    """The parent's side of `serve_tasks`: a child process and the file that records its stream position."""

    def __init__(self, entry_point: str, environment: Mapping[str, str]) -> None:
        self._position_file = tempfile.TemporaryFile()  # noqa: SIM115
        descriptor = self._position_file.fileno()
        # The child detects a hang itself, because a task can run for any length of time without a message.
        self.process = ChildProcess(
            serve_tasks,
            (descriptor, entry_point, HANG_TIMEOUT_SECONDS),
            environment=environment,
            pass_fds=[descriptor],
        )

    def run_task(
        self, task: Task[Any], progress: ProgressCallback, on_warning: WarningCallback
    ) -> tuple[str, Any]:
        message_type, value = self._send_and_receive(task)
        while message_type not in ("result", "error"):
            progress(*value) if message_type == "progress" else on_warning(value)
            message_type, value = self._send_and_receive(None)
        return message_type, value

    def _send_and_receive(self, task: Task[Any] | None) -> tuple[str, Any]:
        try:
            if task:
                self.process.channel.send(task)
            return self.process.channel.receive()
        except CHANNEL_ERRORS:
            exit_status = self.process.close(exit_timeout=None)
            is_decoding, *crash_range = POSITION_RECORD.unpack(
                os.pread(self._position_file.fileno(), POSITION_RECORD.size, 0) or bytes(POSITION_RECORD.size)
            )
            raise _ChildExitError(exit_status, StreamRange(*crash_range) if is_decoding else None) from None

    def close(self) -> None:
        """Kill the process. A call that a signal interrupted can be repeated."""
        try:
            self.process.close()
        finally:
            self._position_file.close()


class WorkerSupervisor:
    """Runs one task at a time in a child process, which starts on demand and restarts after a crash."""

    def __init__(self, entry_point: str, environment: Mapping[str, str] | None = None) -> None:
        self._entry_point = entry_point
        self._environment = environment or {}
        self._child: _WorkerProcess | None = None
        self._lock, self._is_stopped = threading.Lock(), False

    def run_task(
        self, task: Task[ResultT], progress: ProgressCallback, on_warning: WarningCallback
    ) -> ResultT:
        """Run `task` and return its result. Pictures are skipped only if a crash recurs in their range."""
        previous_crash_range, restart_count, skipped_count = None, 0, 0
        while True:
            try:
                message_type, value = self._ensure_child().run_task(task, progress, on_warning)
                break
            except _ChildExitError as exit_error:
                self.close()
                crash_range = (
                    None if exit_error.crash_range in task.skipped_ranges else exit_error.crash_range
                )
                if (
                    crash_range
                    and (
                        skipped_count
                        or (previous_crash_range and previous_crash_range.has_overlap(crash_range))
                    )
                    and skipped_count < MAX_SKIPPED_RANGES
                ):
                    task = replace(task, skipped_ranges=(*task.skipped_ranges, crash_range))
                    skipped_count += 1
                elif restart_count < _MAX_RESTARTS:
                    previous_crash_range, restart_count = crash_range, restart_count + 1
                else:
                    raise DecoderError(f"the decoder process crashed repeatedly ({exit_error})") from None
            except BaseException:
                self.close()
                raise
        if message_type == "error":
            raise value
        return value

    def _ensure_child(self) -> _WorkerProcess:
        with self._lock:
            if self._is_stopped:
                raise DecoderError("the task was canceled")
            try:
                self._child = self._child or _WorkerProcess(self._entry_point, self._environment)
            except OSError as error:
                raise DecoderError(f"cannot start a worker process: {error.strerror}") from error
            return self._child

    def stop(self) -> None:
        """Kill the child process and prevent restarts. This method is thread-safe."""
        with self._lock:
            self._is_stopped = True
            if self._child:
                self._child.process.kill()

    def close(self) -> None:
        with self._lock:
            if self._child:
                self._child.close()
            self._child = None
