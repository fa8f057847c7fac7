"""Translates lines of text with a model, for validation and for `hpcseq translate`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from safetensors import SafetensorError

from hpcseq.config.schema import Config
from hpcseq.config.trainer import Pair
from hpcseq.errors import UsageError
from hpcseq.runs import files
from hpcseq.runs.names import VOCABULARY
from hpcseq.seq import hardware, models, weights
from hpcseq.seq.batches import pad
from hpcseq.seq.models import Model
from hpcseq.seq.schedule import batch_bounds
from hpcseq.seq.search import Search
from hpcseq.seq.vocabulary import END, Vocabulary

_TOKENS = 16384  # in one pass: source tokens multiplied by the beam width


@dataclass(frozen=True)
class Translator:
    """A model with all that it needs to turn lines of text into their translations."""

    model: Model
    vocabulary: Vocabulary
    device: torch.device
    autocast: torch.autocast
    max_length: int  # a source line is truncated to this many pieces
    beat: Callable[[], None] = lambda: None  # the heartbeat, called after each batch

    def __call__(self, lines: Sequence[str], pair: Pair, search: Search) -> list[str]:
        """Return one translation for each line, in order. An empty line stays empty."""
        sources = [each[:-1][: self.max_length] for each in self.vocabulary.encode(list(lines))]
        order = sorted((i for i in range(len(lines)) if sources[i]), key=lambda i: len(sources[i]))
        groups = ((end, len(sources[index]) + 1) for end, index in enumerate(order, 1))
        translations = [""] * len(lines)
        with self.model.evaluating(), self.autocast:
            for start, end in pairwise(batch_bounds(groups, _TOKENS // search.beam)):
                source = pad([[*sources[index], END] for index in order[start:end]], self.device)
                found = self.model.translate(source, pair, search)
                for index, pieces in zip(order[start:end], found, strict=True):
                    translations[index] = self.vocabulary.decode(pieces)
                self.beat()
        return translations


def load(config: Config, folder: Path, weight_files: Sequence[Path]) -> Translator:
    """Load the model of the run in `folder`, with the average of these weights.

    It runs on a GPU if there is one.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    hardware.configure(device)
    try:
        vocabulary = Vocabulary(files.read_bytes(folder / VOCABULARY))
        model = models.build(config, vocabulary)
        model.load_state_dict(weights.average(weight_files))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UsageError(
            f"cannot load the model in {folder} ({error}); restore its files and its class"
        ) from None
    autocast = hardware.autocast(device, config.train.precision)
    return Translator(model.to(device), vocabulary, device, autocast, config.data.max_length)
