"""Graceful shutdown on SIGINT, SIGTERM and SIGHUP."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A subsequent SIGINT or SIGTERM terminates the process.

    Call this only from the main thread.
    """
    stop_event = threading.Event()
    next_handlers = {signal.SIGINT: signal.SIG_DFL, signal.SIGTERM: signal.SIG_DFL}
    # nohup ignores SIGHUP, and a terminal that closes can send it twice.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        next_handlers[signal.SIGHUP] = signal.SIG_IGN

    def request_stop(*_: object) -> None:
        for signal_number, handler in next_handlers.items():
            signal.signal(signal_number, handler)
        # Set the event from another thread, because the interrupted code may hold the event's lock.
        threading.Thread(target=stop_event.set, daemon=True).start()

    previous_handlers = {
        signal_number: signal.signal(signal_number, request_stop) for signal_number in next_handlers
    }
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
