"""The entry point. A command's module is imported only when it runs, so `--help` is quick."""

import argparse
import os
import sys
from importlib import import_module
from typing import NoReturn

from hpcseq.cli import arguments, exit_codes
from hpcseq.errors import UsageError, suggest

_TAKE_A_PROGRAM = ("run", "drill")  # after --


def _dispatch(words: list[str]) -> int:
    """Parse the command line, run the command that it names, and return its exit code."""
    top, parsers = arguments.parsers()
    if "_ARGCOMPLETE" in os.environ:
        import_module("hpcseq.cli.completion").answer(top)
    if words == ["--version"]:
        print("hpcseq", import_module("importlib.metadata").version("hpcseq"))
        return 0
    if not words or words[0].startswith("-"):
        top.parse_args(words[:1] or ["--help"])  # prints the help or refuses, and never returns
    name, *words = words
    if name not in parsers:
        raise UsageError(f"there is no command {name!r}; {suggest(name, parsers)}")
    program: list[str] = []
    if name in _TAKE_A_PROGRAM and "--" in words:
        dashes = words.index("--")
        words, program = words[:dashes], words[dashes + 1 :]
        if not program:
            raise UsageError("nothing follows --; put your command there, or leave it out")
    args = parsers[name].parse_intermixed_args(words, argparse.Namespace(command=program))
    from hpcseq.api.errors import BackendError

    try:
        return int(import_module(f"hpcseq.cli.{name}").main(args))
    except BackendError as error:
        raise error.for_user() from None


def main() -> NoReturn:
    sys.exit(exit_codes.exit_code_of(lambda: _dispatch(sys.argv[1:])))
