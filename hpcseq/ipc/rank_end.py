"""What a keeper has found out about its rank's end, as it sends it to the coordinator."""

from msgspec import Struct

from hpcseq.runs.records import FailureCode
from hpcseq.runs.warnings import Kind


class GroupProgress(Struct, omit_defaults=True):
    """How far one rank got in one process group, whose collectives are numbered from 1."""

    group: str  # the backend, and torch's name for the group, which all its ranks share
    entered: int  # the last collective that the rank called
    operation: str = ""  # the first that has not finished, if there is one
    number: int = 0  # of that operation; 0 for a send or receive, which ranks do not count alike


class ParsedLog(Struct, omit_defaults=True):
    output: str = ""  # the last lines, before any dump
    errors: list[str] = []  # the last exception, after those that it was raised from
    traceback: str = ""
    is_recent: bool = False  # little was printed after it, so it was hardly handled
    worker_error: str = ""  # of a child process, just before
    worker_traceback: str = ""
    abort_reason: str = ""  # what C++ said as it gave up
    fatal: str = ""  # faulthandler's name for a signal
    dump: str = ""  # the stack at that signal, outermost call first
    in_main: bool = False  # the program was still running then, and not shutting down
    collectives: list[GroupProgress] = []  # from its flight recorder, if that was dumped


class Exit(Struct, omit_defaults=True):
    """How a rank ended."""

    code: int  # what its status would have been, had nothing hidden it
    summary: str = ""  # the cause, where the code does not give it
    failure_code: FailureCode | None = None
    warnings: dict[Kind, str] = {}  # of a rank that counts as finished
    # Of the Python that the status comes from, if there is one:
    error: str = ""
    raised: bool = False
    gave_reason: bool = False
