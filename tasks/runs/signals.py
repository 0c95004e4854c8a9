"""Defers a stop signal until the current step has finished and been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Collect SIGINT (Ctrl-C), SIGTERM and SIGHUP in a list. A second Ctrl-C raises at once.

    If any signal was received, KeyboardInterrupt is raised when the block ends.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        if received_signals and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        received_signals.append(signal_number)

    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    sighup = getattr(signal, "SIGHUP", None)  # Windows has none, and nohup asks to ignore it
    if sighup and signal.getsignal(sighup) != signal.SIG_IGN:
        signal_numbers.append(sighup)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other may set handlers
        for signal_number in signal_numbers:
            previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if received_signals:
        raise KeyboardInterrupt
