"""`hpcseq translate`"""

import io
import sys
from argparse import Namespace
from pathlib import Path

from hpcseq.config.schema import Config
from hpcseq.config.trainer import Pair
from hpcseq.console import notice
from hpcseq.errors import UsageError, at_least, suggest
from hpcseq.monitor import lookup
from hpcseq.runs import files
from hpcseq.runs.checkpoints import OBJECTS_FILE
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root
from hpcseq.seq.files import lines_of, read_lines

_CHUNK_LINES = 10_000


def main(args: Namespace) -> int:
    run = lookup.find_one(Root.default(), args.run)
    if run.identity.command:
        raise UsageError(f"{run.id} ran a program of its own; name a run of the built-in trainer")
    config = run.config()
    pair, weight_files = _pair(config, args.pair), _weight_files(run, args.best, args.average)
    beam = config.train.beam if args.beam is None else args.beam
    penalty = config.train.length_penalty if args.length_penalty is None else args.length_penalty
    at_least("--beam", beam, 1)
    at_least("--length-penalty", penalty, 0)
    lines, references = _input(args.file), args.reference and list(read_lines(args.reference))
    if args.reference and (len(references) != len(lines) or not lines):
        raise UsageError(
            f"{args.reference} has {len(references)} lines and the input {len(lines)}; "
            "give one reference for each line"
        )

    from hpcseq.seq import translator  # torch takes seconds, so bad input is refused first
    from hpcseq.seq.search import Search

    sys.path[:0] = _code_folders(run) if config.has_own_model else []
    translate, translations, cut = translator.load(config, run.dir, weight_files), [], 0
    for first in range(0, len(lines), _CHUNK_LINES):
        chunk = lines[first : first + _CHUNK_LINES]
        cut += sum(
            len(row) - 1 > translate.max_length for row in translate.vocabulary.encode(chunk)
        )
        found = translate(chunk, pair, Search(beam, penalty))
        sys.stdout.buffer.write("".join(f"{line}\n" for line in found).encode())
        sys.stdout.buffer.flush()
        translations += found if references else []
    if cut:
        notice(f"lines cut to data.max_length={translate.max_length} pieces: {cut:,}")
    if references:
        _print_scores(translations, references)
    return 0


def _pair(config: Config, asked: str | None) -> Pair:
    pairs = config.data.directions
    if config.data.monolingual:
        pairs = [*pairs, Pair(*reversed(pairs[0]))]
    known = {str(pair): pair for pair in pairs}
    if asked is None and len(config.data.directions) > 1:
        raise UsageError(f"the run translates {', '.join(known)}; choose one with --pair")
    if asked is not None and asked not in known:
        raise UsageError(f"the run does not translate {asked}; {suggest(asked, known)}")
    return known[asked] if asked else pairs[0]


def _weight_files(run: RunFolder, best: bool, average: int | None) -> list[Path]:
    at_least("--average", average, 1)
    if not (best or average) and files.exists(run.weights_file):
        return [run.weights_file]
    checkpoints, steps = run.checkpoints, run.checkpoints.steps()
    if not steps:
        raise UsageError(f"{run.id} has no checkpoint; see `hpcseq status {run.id}`")
    # Without an old best, and those saved just ahead of a validation.
    recent = [step for step in steps[-run.config().checkpoint.keep :] if step + 1 not in steps]
    if len(recent) < (average or 1):
        raise UsageError(
            f"{run.id} has {len(recent)} distinct checkpoints; "
            "average fewer, or train with a higher checkpoint.keep"
        )
    chosen = [checkpoints.best_as_of(steps[-1]) or steps[-1]] if best else recent[-(average or 1) :]
    for step in chosen:
        if damage := checkpoints.damage(step):
            raise UsageError(f"{checkpoints.path(step)} is damaged ({damage}); remove it")
    notice(f"using the checkpoint{'s' * (len(chosen) > 1)} of step {', '.join(map(str, chosen))}")
    return [checkpoints.path(step) / OBJECTS_FILE for step in chosen]


def _input(file: Path | None) -> list[str]:
    if file and str(file) != "-":
        return list(read_lines(file))
    if sys.stdin.isatty():
        notice("type one sentence a line, and then Ctrl-D")
    return list(lines_of(io.BytesIO(sys.stdin.buffer.read()), "standard input"))


def _code_folders(run: RunFolder) -> list[str]:
    """Where a user's model class is: in the run's snapshot, or once that is cleaned, at home."""
    folders, submission = [Path(run.identity.cwd)], run.submission()
    if submission and (code := submission.code) and folders[0].is_relative_to(code.project):
        snapshot = Root.holding(run).snapshot_dir(code.snapshot)
        folders.insert(0, snapshot / folders[0].relative_to(code.project))
    return list(map(str, folders))


def _print_scores(translations: list[str], references: list[str]) -> None:
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    for metric in (BLEU(force=True), CHRF()):
        score = metric.corpus_score(translations, [references])
        print(f"{score.name} {score.score:.2f} {metric.get_signature()}", file=sys.stderr)
