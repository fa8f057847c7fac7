"""The `model` keys of each built-in model. The models themselves are in `hpcseq.seq.models`.

The class that `_target_` names is called with `vocab_size` and the other keys. Neither a `_target_`
nor a default here may change: stored runs name the former, and a run's id leaves out every key that
is at its default.
"""

from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from hpcseq.config.trainer import Data
from hpcseq.errors import UsageError, at_least, fraction

_PACKAGE = "hpcseq.seq.models"


@dataclass
class EncoderDecoder:
    """The keys that every built-in model has."""

    _target_: str = ""
    """The import path of the model's class."""
    width: int = 256
    """The size of embeddings and hidden states."""
    encoder_layers: int = 3
    """The number of layers that read the source."""
    decoder_layers: int = 3
    """The number of layers that write the target."""
    dropout: float = 0.1
    """The probability that dropout zeroes a value."""

    def check(self) -> None:
        """Raise UsageError if a key is out of range, including the sizes that subclasses add."""
        at_least("model.width", self.width, 2)
        for key in (
            "heads",
            "feed_forward",
            "kernel",
            "rounds",
            "encoder_layers",
            "decoder_layers",
        ):
            at_least(f"model.{key}", getattr(self, key, None), 1)
        fraction("model.dropout", self.dropout)

    def check_data(self, data: Data) -> None:
        """Raise UsageError if the model cannot learn from this kind of corpus."""
        if data.monolingual:
            raise UsageError("this model needs parallel text; use model=unsupervised")
        if len({pair.target for pair in data.directions}) > 1:
            raise UsageError("this model writes one language; use model=multilingual_transformer")


@dataclass
class Lstm(EncoderDecoder):
    """The keys of `model=lstm`."""

    _target_: str = f"{_PACKAGE}.lstm.Lstm"


@dataclass
class Conv(EncoderDecoder):
    """The keys of `model=conv`."""

    _target_: str = f"{_PACKAGE}.conv.Conv"
    kernel: int = 3
    """The kernel size: how many positions one convolution reads."""


@dataclass
class Transformer(EncoderDecoder):
    """The keys of `model=transformer` and of its other sizes."""

    _target_: str = f"{_PACKAGE}.transformer.Transformer"
    heads: int = 4
    """The number of attention heads. It must divide `width`."""
    feed_forward: int = 512
    """The inner size of the feed-forward blocks."""

    def check(self) -> None:
        super().check()
        if self.width % self.heads:
            raise UsageError(
                f"model.heads={self.heads} does not divide model.width={self.width}; "
                "make the width a multiple of the heads"
            )


@dataclass
class Levenshtein(Transformer):
    """The keys of `model=levenshtein`."""

    _target_: str = f"{_PACKAGE}.levenshtein.Levenshtein"
    rounds: int = 10
    """The maximum number of rounds of deleting and inserting in one translation."""
    gap_penalty: float = 0
    """Subtracted from the logit of inserting nothing, so more gives longer translations."""


@dataclass
class Multilingual(Transformer):
    """The keys of `model=multilingual_transformer`."""

    _target_: str = f"{_PACKAGE}.multilingual.MultilingualTransformer"
    share_encoders: bool = True
    """Whether all source languages use one encoder, or each has its own."""
    share_decoders: bool = True
    """Whether all target languages use one decoder, or each has its own."""
    share_embeddings: bool = True
    """Whether all languages use one embedding table, or each has its own."""

    def check_data(self, data: Data) -> None:
        if data.monolingual:
            super().check_data(data)


@dataclass
class Unsupervised(Multilingual):
    """The keys of `model=unsupervised`."""

    _target_: str = f"{_PACKAGE}.unsupervised.Unsupervised"
    word_drop: float = 0.1
    """The probability that noise deletes a word."""
    word_blank: float = 0.1
    """The probability that noise replaces a word's pieces with the unknown piece."""
    word_shuffle: int = 3
    """How many positions noise may move a word."""
    back_translate_from: float = 0.3
    """The fraction of the run's steps after which back-translation begins."""
    denoise_until: float = 0.5
    """The fraction of the run's steps after which denoising ends."""

    def check(self) -> None:
        super().check()
        for key in ("word_drop", "word_blank", "back_translate_from"):
            fraction(f"model.{key}", getattr(self, key))
        for key in ("word_shuffle", "denoise_until"):
            at_least(f"model.{key}", getattr(self, key), 0)

    def check_data(self, data: Data) -> None:
        if not data.monolingual or len({*chain(*data.directions)}) > 2:
            raise UsageError(
                "this model learns from the texts of two languages; "
                "set data.monolingual=true, and name just two in data.pairs"
            )


SCHEMAS: dict[str, type[EncoderDecoder]] = {
    "conv": Conv,
    "levenshtein": Levenshtein,
    "lstm": Lstm,
    "multilingual": Multilingual,
    "transformer": Transformer,
    "unsupervised": Unsupervised,
}
_DEFAULTS = {schema._target_: asdict(schema()) for schema in SCHEMAS.values()}


def defaults_of(model: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults of a built-in model's keys, or nothing for a user's own model.

    They fill in the keys that were added after a stored run was made.
    """
    found = _DEFAULTS.get(str(model.get("_target_")), {})
    return {key: value for key, value in found.items() if key != "_target_"}
