"""Translating lines with a run of the built-in trainer, and scoring the result."""

import io
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hpcseq.config.schema import Config
from hpcseq.config.trainer import Pair
from hpcseq.console import notice
from hpcseq.errors import UsageError, at_least, suggest
from hpcseq.runs import files
from hpcseq.runs.checkpoints import OBJECTS_FILE
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.root import Root
from hpcseq.seq.files import lines_of, read_lines

_CHUNK_LINES = 10_000


@dataclass(frozen=True)
class Translation:
    """A run's weights and the settings to translate with, as `prepare` has checked them."""

    run: RunFolder
    config: Config
    pair: Pair
    weight_files: list[Path]  # several are averaged
    beam: int
    length_penalty: float

    def translate(self, lines: Sequence[str]) -> Iterator[list[str]]:
        """Load the model, and yield the lines' translations in order, a chunk at a time.

        A model of the user's own is imported, for which its folder is put on `sys.path`.
        """
        # Not at the top: torch takes seconds, and bad input should be refused before that.
        from hpcseq.seq import translator
        from hpcseq.seq.search import Search

        if self.config.has_own_model:
            sys.path[:0] = _code_folders(self.run)
        model = translator.load(self.config, self.run.dir, self.weight_files)
        too_long = 0
        for first in range(0, len(lines), _CHUNK_LINES):
            chunk = list(lines[first : first + _CHUNK_LINES])
            too_long += sum(
                len(row) - 1 > model.max_length for row in model.vocabulary.encode(chunk)
            )
            yield model(chunk, self.pair, Search(self.beam, self.length_penalty))
        if too_long:
            notice(f"lines cut to data.max_length={model.max_length} pieces: {too_long:,}")


class Score(NamedTuple):
    name: str
    value: float
    signature: str  # sacreBLEU's, which says how it was computed


def prepare(
    run: RunFolder,
    *,
    pair: str | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    best: bool = False,
    average: int | None = None,
) -> Translation:
    """Choose the run's weights and settings as `hpcseq translate` does, without loading them."""
    if run.identity.command:
        raise UsageError(f"{run.id} ran a program of its own; name a run of the built-in trainer")
    config = run.config()
    direction = _pair(config, pair)
    weight_files = _weight_files(run, best, average)
    if beam is None:
        beam = config.train.beam
    if length_penalty is None:
        length_penalty = config.train.length_penalty
    at_least("--beam", beam, 1)
    at_least("--length-penalty", length_penalty, 0)
    return Translation(run, config, direction, weight_files, beam, length_penalty)


def read_input(source: Path | bytes) -> list[str]:
    """Return the lines of a file, or of what came on standard input."""
    if isinstance(source, Path):
        return list(read_lines(source))
    return list(lines_of(io.BytesIO(source), "standard input"))


def read_references(file: Path, line_count: int) -> list[str]:
    """Return the file's lines, which must be one for each line of the input."""
    references = list(read_lines(file))
    if len(references) != line_count or not line_count:
        raise UsageError(
            f"{file} has {len(references)} lines and the input {line_count}; "
            "give one reference for each line"
        )
    return references


def scores(translations: list[str], references: list[str]) -> Iterator[Score]:
    """Yield BLEU and chrF."""
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    for metric in (BLEU(force=True), CHRF()):
        score = metric.corpus_score(translations, [references])
        yield Score(score.name, score.score, str(metric.get_signature()))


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
    """Return the final weights if there are any and nothing else is asked for, or checkpoints."""
    at_least("--average", average, 1)
    if not (best or average) and files.exists(run.weights_file):
        return [run.weights_file]
    checkpoints, steps, count = run.checkpoints, run.checkpoints.steps(), average or 1
    if not steps:
        raise UsageError(f"{run.id} has no checkpoint; see `hpcseq status {run.id}`")
    # This leaves out an old best checkpoint, and those saved one step before a validation.
    recent = [step for step in steps[-run.config().checkpoint.keep :] if step + 1 not in steps]
    if len(recent) < count:
        raise UsageError(
            f"{run.id} has {len(recent)} distinct checkpoints; "
            "average fewer, or train with a higher checkpoint.keep"
        )
    chosen = [checkpoints.best_as_of(steps[-1]) or steps[-1]] if best else recent[-count:]
    for step in chosen:
        if damage := checkpoints.damage(step):
            raise UsageError(f"{checkpoints.path(step)} is damaged ({damage}); remove it")
    noun = "checkpoints" if len(chosen) > 1 else "checkpoint"
    notice(f"using the {noun} of step {', '.join(map(str, chosen))}")
    return [checkpoints.path(step) / OBJECTS_FILE for step in chosen]


def _code_folders(run: RunFolder) -> list[str]:
    """Return where to import the user's model from: the snapshot, then the starting folder.

    The second serves once `clean` has removed the first.
    """
    cwd, submission = Path(run.identity.cwd), run.submission()
    code = submission.code if submission else None
    if not code or not cwd.is_relative_to(code.project):
        return [str(cwd)]
    snapshot = Root.holding(run).snapshot_dir(code.snapshot)
    return [str(snapshot / cwd.relative_to(code.project)), str(cwd)]
