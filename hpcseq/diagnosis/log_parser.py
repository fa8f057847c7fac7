"""What a dead rank's log says of its death, read in bounded time and memory."""

import linecache
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import BinaryIO

from hpcseq.ipc.rank_end import ParsedLog

_BLOCK = 1 << 16
_MAX_SEARCH = 1 << 26  # how far from the end a traceback may begin
_MAX_LINES, _MAX_LINE, _MAX_FRAMES = 20, 400, 30
_MAX_TRACEBACKS = 10
_TRACEBACK = "Traceback (most recent call last):"
_FATAL = "Fatal Python error: "
_CHAIN = re.compile(r"\n\n(During handling of the above|The above exception was the direct).*\n\n$")
_NOT_FATAL = re.compile(r"(Original |Exception (ignored|in thread)\b.*\n|Logging error ---\n)$")
_IN_WORKER = re.compile(r"Process \S+:\n$")
# What torch, and an exception group, put before each line of a traceback.
_PREFIX = re.compile(r"\[rank\d+\]: ?|^ +\| |^ +\+-[-+\d ]+$", re.MULTILINE)
_LOG_LINE = re.compile(r"\[[IWE]\d{0,4} ")  # of torch's C++
_NOISE = re.compile(rf"\s|$|frame #|{_LOG_LINE.pattern}")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def read(path: Path, cwd: str = ".") -> ParsedLog:
    log = ParsedLog()
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            tail = _text(file, size - 2 * _BLOCK, size)
            _read_exception(file, size, log)
    except OSError:
        return log
    if _FATAL in tail:
        tail, _, dump = tail.rpartition(_FATAL)
        _read_dump(dump, cwd, log)
    if (at := tail.rfind("what():")) >= 0:  # a native stack of any length follows it
        log.abort_reason = _shortened(tail[at:].split("\n")[:_MAX_LINES])
    lines = tail.rstrip().split("\n")[-_MAX_LINES:]
    log.output = _shortened([line.rstrip("\r").rpartition("\r")[2] for line in lines])
    # A syntax error in the main script comes with no heading.
    if not log.errors and re.match(r"(Syntax|Indentation|Tab)Error: ", lines[-1]):
        log.errors, log.traceback = [_shortened(lines[-1:])], _shortened(lines[-4:-1])
        log.is_recent = True
    return log


def _read_exception(file: BinaryIO, size: int, log: ParsedLog) -> None:
    end, is_chained = size, True
    for start in islice(_tracebacks_from_last(file, size), _MAX_TRACEBACKS):
        before = _text(file, start - 1000, start)
        if _NOT_FATAL.search(before):
            end = end if before.endswith("Original ") else start
            continue
        lines = _text(file, start, min(end, start + _BLOCK)).partition(_FATAL)[0].split("\n")[1:]
        frames = list(takewhile(lambda line: line.startswith(" "), lines))
        after = lines[len(frames) :]
        message = takewhile(lambda line: not _LOG_LINE.match(line), after[:_MAX_LINES])
        error, traceback = _shortened(message).strip(), _shortened(frames[-3 * _MAX_FRAMES :])
        if _IN_WORKER.search(before):
            log.worker_error, log.worker_traceback = error.partition("\n")[0], traceback
        elif not is_chained:
            return
        else:
            if not log.errors:
                printed = sum(not _NOISE.match(line) for line in after)
                log.traceback = traceback
                log.is_recent = printed <= 2 * _MAX_LINES and end - start < _BLOCK
            log.errors.insert(0, error)
            is_chained = bool(_CHAIN.search(before))
        end = start


def _tracebacks_from_last(file: BinaryIO, size: int) -> Iterator[int]:
    heading = _TRACEBACK.encode()
    for end in range(size, max(0, size - _MAX_SEARCH), -_BLOCK):
        start = file.seek(max(0, end - _BLOCK))
        block = file.read(end - start + len(heading) - 1)
        at = len(block)
        while (at := block.rfind(heading, 0, at)) >= 0:
            yield start + at


def _read_dump(dump: str, cwd: str, log: ParsedLog) -> None:
    log.fatal = dump.partition("\n")[0][:_MAX_LINE]
    threads = re.findall(r"^((?:Current thread|Thread|Stack) [0(].*\n(?:  .*\n)*)", dump, re.M)
    if not threads:
        return
    main = threads[-1]
    log.in_main = bool(re.search(r" in <module>$|^  \.\.\.$", main, re.MULTILINE))
    faulting = next((thread for thread in threads if thread.startswith("Current")), main)
    lines = []
    for path, number, function in reversed(_FRAME.findall(faulting)[:_MAX_FRAMES]):
        lines.append(f'  File "{path}", line {number}, in {function}')
        if source := linecache.getline(str(Path(cwd, path)), int(number)).strip():
            lines.append(f"    {source}")
    linecache.clearcache()
    log.dump = _shortened(lines)


def _text(file: BinaryIO, start: int, end: int) -> str:
    text = file.read(end - file.seek(max(0, start))).decode(errors="replace")
    return _PREFIX.sub("", text)


def _shortened(lines: Iterable[str]) -> str:
    return "\n".join(line if len(line) <= _MAX_LINE else f"{line[:_MAX_LINE]}..." for line in lines)
