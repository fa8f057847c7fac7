"""Schemas of the built-in models. `_target_` is called with `vocab_size` and the other keys.

Runs store these `_target_` paths, and leave keys at these defaults out of their ids.
"""

from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from hpcseq.config.trainer import Data
from hpcseq.errors import UsageError, at_least, fraction

_HOME = "hpcseq.seq.models"


@dataclass
class EncoderDecoder:
    _target_: str = ""
    width: int = 256
    """The size of embeddings and hidden states."""
    encoder_layers: int = 3
    decoder_layers: int = 3
    dropout: float = 0.1

    def check(self) -> None:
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
        if data.monolingual:
            raise UsageError("this model needs parallel text; use model=unsupervised")
        if len({pair.target for pair in data.directions}) > 1:
            raise UsageError("this model writes one language; use model=multilingual_transformer")


@dataclass
class Lstm(EncoderDecoder):
    _target_: str = f"{_HOME}.lstm.Lstm"


@dataclass
class Conv(EncoderDecoder):
    _target_: str = f"{_HOME}.conv.Conv"
    kernel: int = 3
    """The places that one convolution reads."""


@dataclass
class Transformer(EncoderDecoder):
    _target_: str = f"{_HOME}.transformer.Transformer"
    heads: int = 4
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
    _target_: str = f"{_HOME}.levenshtein.Levenshtein"
    rounds: int = 10
    """The most rounds of deleting and inserting in a translation."""
    gap_penalty: float = 0
    """Taken from the logit of inserting nothing, which makes translations longer."""


@dataclass
class Multilingual(Transformer):
    _target_: str = f"{_HOME}.multilingual.MultilingualTransformer"
    share_encoders: bool = True
    share_decoders: bool = True
    share_embeddings: bool = True

    def check_data(self, data: Data) -> None:
        if data.monolingual:
            super().check_data(data)


@dataclass
class Unsupervised(Multilingual):
    _target_: str = f"{_HOME}.unsupervised.Unsupervised"
    word_drop: float = 0.1
    word_blank: float = 0.1
    word_shuffle: int = 3
    """How many places noise may move a word."""
    back_translate_from: float = 0.3
    """The share of the run's steps after which back-translation begins."""
    denoise_until: float = 0.5
    """The share of them after which denoising ends."""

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
    """Those of a built-in model's keys. A run that is older than a key gets its default."""
    found = _DEFAULTS.get(str(model.get("_target_")), {})
    return {key: value for key, value in found.items() if key != "_target_"}
