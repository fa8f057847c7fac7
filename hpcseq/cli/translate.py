"""`hpcseq translate`: translate lines with a run of the built-in trainer."""

import sys
from argparse import Namespace
from pathlib import Path

from hpcseq.api import queries, translating
from hpcseq.console import notice


def main(args: Namespace) -> int:
    translation = translating.prepare(
        queries.find_one(args.run),
        pair=args.pair,
        beam=args.beam,
        length_penalty=args.length_penalty,
        best=args.best,
        average=args.average,
    )
    lines = _read_input(args.file)
    references = translating.read_references(args.reference, len(lines)) if args.reference else []
    to_score: list[str] = []
    for chunk in translation.translate(lines):
        sys.stdout.buffer.write("".join(f"{line}\n" for line in chunk).encode())
        sys.stdout.buffer.flush()
        if references:
            to_score += chunk
    if references:
        for score in translating.scores(to_score, references):
            print(f"{score.name} {score.value:.2f} {score.signature}", file=sys.stderr)
    return 0


def _read_input(file: Path | None) -> list[str]:
    if file and str(file) != "-":
        return translating.read_input(file)
    if sys.stdin.isatty():
        notice("type one sentence a line, and then Ctrl-D")
    return translating.read_input(sys.stdin.buffer.read())
