"""A Python child process with a message channel, which isolates its parent from decoder crashes."""

import json
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from streamconceal.runtime.child_environment import build_child_environment

CHANNEL_ERRORS = (EOFError, OSError, pickle.UnpicklingError)
"""The exceptions that a channel raises if the other process exits or exceeds the timeout."""
_SOCKET_BUFFER_BYTES = 4 << 20
# multiprocessing would re-import the caller's script, and so run it again unless it has a main guard.
_BOOTSTRAP_CODE = (
    "import sys; sys.path[:] = sys.argv[4:];"
    " from streamconceal.runtime.child_process import run_main; run_main(*sys.argv[1:4])"
)


class PickleChannel:
    """Pickled messages over a private stream socket."""

    def __init__(self, sock: socket.socket, timeout: float | None = None) -> None:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        sock.settimeout(timeout)
        self._socket, self._reader, self._writer = sock, sock.makefile("rb"), sock.makefile("wb")

    def set_timeout(self, timeout: float | None) -> None:
        self._socket.settimeout(timeout)

    def send(self, message: object) -> None:
        # Protocol 5 writes array memory to the socket without a copy.
        pickle.dump(message, self._writer, protocol=5)
        self._writer.flush()

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def close(self) -> None:
        # Without the shutdown, closing the writer could block on the remainder of an interrupted message.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for resource in (self._reader, self._writer, self._socket):
            with suppress(OSError):
                resource.close()


class ChildProcess:
    """A new interpreter that calls `main(channel, *arguments)`. The caller implements the restart policy.

    `main` is a module-level function, and `arguments` are JSON values. The child never receives SIGINT, and
    its stdin reaches EOF when the parent exits. `channel` raises TimeoutError if the child is unresponsive
    for `hang_timeout` seconds; None disables the timeout.
    """

    def __init__(
        self,
        main: Callable[..., None],
        arguments: Sequence[object] = (),
        *,
        hang_timeout: float | None = None,
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        start_new_session: bool = False,
    ) -> None:
        parent_socket, child_socket = socket.socketpair()
        self.channel = PickleChannel(parent_socket, hang_timeout)
        argv = [f"{main.__module__}:{main.__name__}", child_socket.fileno(), json.dumps(arguments), *sys.path]
        # The child inherits the blocked SIGINT. The parent handles Ctrl-C and terminates the child.
        signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP_CODE, *map(str, argv)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno(), *pass_fds],
                start_new_session=start_new_session,
                env={**build_child_environment(), **(environment or {})},
            )
        except OSError:
            self.channel.close()
            raise
        finally:
            child_socket.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def exit_status(self) -> int | None:
        """The exit code or the negated signal number, once `close` has returned."""
        return self._process.returncode

    def kill(self) -> None:
        """Send SIGKILL to the child. This method is thread-safe."""
        self._process.kill()

    def close(self, exit_timeout: float | None = 0) -> int:
        """Close the channel, and return the exit status.

        The child is killed unless it exits within `exit_timeout` seconds; None waits indefinitely.
        """
        with self._process:
            try:
                self.channel.close()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(exit_timeout)
            finally:
                self._process.kill()
        return self._process.returncode


def run_main(main_name: str, socket_descriptor: str, arguments_json: str) -> None:
    """Call the `main` function of a ChildProcess. This is the entry point of the child."""
    channel = PickleChannel(socket.socket(fileno=int(socket_descriptor)))
    resolve_name(main_name)(channel, *json.loads(arguments_json))
