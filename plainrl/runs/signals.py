"""Handle SIGTERM and SIGUSR1, which a scheduler sends before it preempts a job or enforces its time limit."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from plainrl.processes import STOP_SIGNALS, restore_sigterm_in_forks

REQUEUE_EXIT_STATUS = 75  # EX_TEMPFAIL of sysexits.h
DUPLICATE_SIGNAL_SECONDS = 1.0  # a launcher forwards a signal that its workers may also have received directly
DEFERRED_STOP_MESSAGE = b"\nSaving and stopping at the end of this step. A second signal stops immediately.\n"


class StopSignalHandler:
    """Record the first signal if `is_deferring`. Otherwise, and at a later signal, raise KeyboardInterrupt."""

    def __init__(self) -> None:
        self.is_deferring = False
        self.first_signal_time: float | None = None

    @property
    def is_stop_requested(self) -> bool:
        return self.first_signal_time is not None

    def __call__(self, *_: object) -> None:
        if self.first_signal_time is None:
            self.first_signal_time = time.monotonic()
            if self.is_deferring:
                if os.environ.get("RANK", "0") == "0":
                    with suppress(OSError):  # the signal may have killed the pipe's reader
                        os.write(2, DEFERRED_STOP_MESSAGE)  # sys.stderr is not reentrant
                return
        elif time.monotonic() - self.first_signal_time < DUPLICATE_SIGNAL_SECONDS:
            return
        raise KeyboardInterrupt

    def install(self) -> None:
        """Handle both signals from now on. As PID 1 in a container, a process without a handler would ignore them."""
        self.first_signal_time = None
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, self)
        restore_sigterm_in_forks(self)

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Record a signal instead of exiting. A handler that the calling program installed is left in place."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        unhandled = [number for number in STOP_SIGNALS if is_main_thread and signal.getsignal(number) == signal.SIG_DFL]
        for signal_number in unhandled:
            signal.signal(signal_number, self)
        restore_sigterm_in_forks(self)
        self.first_signal_time = None
        self.is_deferring = True
        try:
            yield
        finally:
            self.is_deferring = False
            for signal_number in unhandled:
                signal.signal(signal_number, signal.SIG_DFL)


STOP_SIGNAL_HANDLER = StopSignalHandler()
