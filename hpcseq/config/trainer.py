"""The schema of the built-in trainer's `data`, `optim` and `train` keys."""

from dataclasses import dataclass, field
from typing import NamedTuple

from hpcseq.errors import UsageError, at_least, fraction


class Pair(NamedTuple):
    """A direction of translation, as two language codes such as `en` and `de`."""

    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source}-{self.target}"


@dataclass
class Data:
    """The corpus and its vocabulary."""

    corpus: str = "generated"
    """`generated`, `parallel` or `multi30k`; set by choosing `data=...`."""
    dir: str | None = None
    """The folder of the files `<split>.<language>[.gz]`."""
    pairs: list[str] = field(default_factory=list)
    """Source and target languages, as in `[en-de]` or `[en-de,en-fr]`."""
    temperature: float = 1.5
    """A language pair is drawn in proportion to `lines ** (1 / temperature)`."""
    monolingual: bool = False
    """Whether the training files are unrelated texts, one in each language."""
    train: str = "train"
    """The split to learn from."""
    valid: str = "valid"
    """The split scored during training."""
    test: str = "test"
    """The split scored once, at the end."""
    vocab_size: int = 8000
    """The maximum number of pieces (subwords) in the vocabulary, which all languages share."""
    max_length: int = 256
    """Training pairs with more pieces than this on either side are left out."""
    max_dropped: float = 0.1
    """The fraction of training pairs that may be left out for being too long or empty."""

    @property
    def directions(self) -> list[Pair]:
        """`pairs`, parsed. For the generated corpus it defaults to `en-xx`."""
        if not self.pairs and self.corpus == "generated":
            return [Pair("en", "xx")]
        return [Pair(*map(str.strip, each.split("-"))) for each in self.pairs]

    def check(self) -> None:
        _one_of("data.corpus", self.corpus, "generated", "parallel", "multi30k")
        at_least("data.vocab_size", self.vocab_size, 8)
        at_least("data.max_length", self.max_length, 1)
        at_least("data.temperature", self.temperature, 1)
        if not 0 <= self.max_dropped <= 1:
            raise UsageError(f"data.max_dropped={self.max_dropped} is no share; use 0 to 1")
        for text in self.pairs:
            languages = [part.strip() for part in text.split("-")]
            if len(languages) != 2 or not all(languages) or languages[0] == languages[1]:
                raise UsageError(
                    f"{text!r} in data.pairs is not a pair; "
                    "join two different file suffixes with one hyphen, as in data.pairs=[en-de]"
                )
        pairs = self.directions
        if repeated := next((pair for pair in pairs if pairs.count(pair) > 1), None):
            raise UsageError(f"data.pairs has {repeated} twice; name each pair once")


@dataclass
class Optim:
    """AdamW and its learning rate."""

    schedule: str = "noam"
    """After the warm-up the rate falls as 1/sqrt(step) (`noam`) or straight to zero (`linear`)."""
    lr: float = 2e-3
    """The peak learning rate, reached at the end of the warm-up."""
    warmup_steps: int = 150
    """Steps over which the rate rises from zero."""
    weight_decay: float = 0.0
    """Decoupled weight decay."""
    clip_norm: float = 1.0
    """A gradient with a larger norm is scaled down to this; 0 turns clipping off."""

    def check(self) -> None:
        _one_of("optim.schedule", self.schedule, "noam", "linear")
        at_least("optim.lr", self.lr, 0)
        at_least("optim.warmup_steps", self.warmup_steps, 1)
        at_least("optim.weight_decay", self.weight_decay, 0)
        at_least("optim.clip_norm", self.clip_norm, 0)


@dataclass
class Train:
    """The training loop and its evaluation."""

    steps: int = 400
    """Optimiser steps in the whole run."""
    batch_tokens: int = 1024
    """Tokens in one step over all ranks: sentences times the longest side, padding included."""
    accumulate: int = 1
    """Gradient accumulation: passes that each rank makes in one step. More need less memory."""
    label_smoothing: float = 0.1
    """The fraction of each target's probability that is spread over the vocabulary."""
    precision: str = "auto"
    """`fp32`, `bf16`, or `auto` for bf16 where the hardware has it."""
    log_every: int = 20
    """Steps between logged losses."""
    valid_every: int = 100
    """Steps between validations; the last step always has one."""
    valid_bleu_lines: int = 200
    """Validation lines translated greedily for `valid_bleu`; 0 turns it off."""
    beam: int = 4
    """The beam width for the test split; 1 is greedy."""
    length_penalty: float = 1.0
    """A hypothesis's log-probability is divided by ((5 + length) / 6) to this power."""

    def check(self) -> None:
        for key in ("steps", "batch_tokens", "accumulate", "log_every", "valid_every", "beam"):
            at_least(f"train.{key}", getattr(self, key), 1)
        at_least("train.valid_bleu_lines", self.valid_bleu_lines, 0)
        at_least("train.length_penalty", self.length_penalty, 0)
        fraction("train.label_smoothing", self.label_smoothing)
        _one_of("train.precision", self.precision, "auto", "fp32", "bf16")


def _one_of(key: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise UsageError(f"{key}={value} is unknown; choose one of {', '.join(choices)}")
