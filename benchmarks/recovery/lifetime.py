"""Lets an interrupted benchmark end its processes in order, and leave none behind."""

import ctypes
import os
import signal
import sys

_STOPS = (signal.SIGINT, signal.SIGTERM)
_PR_SET_PDEATHSIG = 1


def exit_when_interrupted():
    """Turn the first Ctrl-C or SIGTERM into SystemExit, and ignore later ones."""

    def stop(signum, _):
        for each in _STOPS:
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + signum)

    for each in _STOPS:
        signal.signal(each, stop)


def detach(signum):
    """In a child, stay clear of the terminal's signals, and get this one if the benchmark dies."""
    os.setsid()
    for each in _STOPS:
        signal.signal(each, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signum)
