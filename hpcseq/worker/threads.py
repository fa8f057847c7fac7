"""What every background thread of a rank does first."""

import signal


def leave_signals_to_the_main_thread() -> None:
    """Block SIGABRT, SIGTERM and SIGINT in the calling thread.

    A keeper gets a hung rank's stack by SIGABRT, and sees that of the thread that takes the signal.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGABRT, signal.SIGTERM, signal.SIGINT])
