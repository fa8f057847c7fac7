"""A Transformer for several language pairs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from hpcseq.seq.loss import cross_entropy
from hpcseq.seq.models import Batch, Model, Pair, Search
from hpcseq.seq.models.layers import Embedding
from hpcseq.seq.models.transformer import Decoder, Encoder, Sizes
from hpcseq.seq.search import beam_search

Part = TypeVar("Part", bound=nn.Module)


class MultilingualTransformer(Model):
    """Its embeddings, encoders and decoders are each shared, or separate for each language.

    `accents` holds the language embedding of each target language.
    """

    def __init__(
        self,
        *,
        vocab_size: int,
        pairs: Sequence[Pair],
        share_encoders: bool,
        share_decoders: bool,
        share_embeddings: bool,
        **keys: float,
    ) -> None:
        super().__init__()
        sizes = Sizes(**keys)  # type: ignore[arg-type]
        sources, targets = zip(*pairs, strict=True)
        self.embeddings = ByLanguage(
            lambda: Embedding(vocab_size, sizes.width), chain(*pairs), share_embeddings
        )
        self.encoders = ByLanguage(lambda: Encoder(sizes), sources, share_encoders)
        self.decoders = ByLanguage(lambda: Decoder(sizes), targets, share_decoders)
        self.accents = ByLanguage(
            lambda: LanguageEmbedding(vocab_size, sizes.width), targets, False
        )

    def loss(self, batch: Batch, smoothing: float) -> Tensor:
        pair_model = PairModel(self, batch.pair)
        logits, _ = pair_model.decode(batch.previous, pair_model.start(batch.source))
        return cross_entropy(logits, batch.target, smoothing)

    def translate(self, source: Tensor, pair: Pair, search: Search) -> list[list[int]]:
        return beam_search(PairModel(self, pair), source, search)


@dataclass(frozen=True)
class PairModel:
    """The parts of a multilingual model that translate one pair, as beam search needs them."""

    model: MultilingualTransformer
    pair: Pair

    @property
    def source_tensors(self) -> int:
        return self.model.decoders[self.pair.target].source_tensors

    def start(self, source: Tensor) -> list[Tensor]:
        model, language = self.model, self.pair.source
        encoded = model.encoders[language](source, model.embeddings[language])
        return model.decoders[self.pair.target].start(*encoded)

    def decode(self, previous: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        model, language = self.model, self.pair.target
        embedding, language_embedding = model.embeddings[language], model.accents[language]
        x, state = model.decoders[language](embedding(previous) + language_embedding.tag, state)
        return embedding.logits(x, language_embedding.bias), state


class LanguageEmbedding(nn.Module):
    """Tells a decoder which language to write.

    `tag` (width,) is added to the input at every position, and `bias` (vocabulary,) to the logits.
    """

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.tag = nn.Parameter(torch.randn(width) / 2)
        self.bias = nn.Parameter(torch.zeros(vocab_size))


class ByLanguage(nn.Module, Generic[Part]):
    """One module for each language, or one that they all share. Index it by language."""

    def __init__(self, make: Callable[[], Part], languages: Iterable[str], is_shared: bool) -> None:
        super().__init__()
        # No ModuleDict: a language's code, such as `to`, may be the name of a module's method.
        self._numbers = {name: 0 if is_shared else n for n, name in enumerate(sorted({*languages}))}
        self._parts = [make() for _ in {*self._numbers.values()}]
        self.parts = nn.ModuleList(self._parts)

    def __getitem__(self, language: str) -> Part:
        return self._parts[self._numbers[language]]
