"""Translation learned from monolingual text alone (Lample et al., 2018)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpcseq.seq.batches import pad
from hpcseq.seq.corpus import Corpus
from hpcseq.seq.models import END, PAD, Batch, Pair, Search, lexicon
from hpcseq.seq.models.multilingual import MultilingualTransformer
from hpcseq.seq.vocabulary import UNKNOWN


class Unsupervised(MultilingualTransformer):
    """A model of two languages, trained by denoising auto-encoding and back-translation.

    It learns to restore a sentence from a noisy copy, and from its own translation of the sentence.
    """

    word_starts: Tensor  # (vocabulary,): whether each piece begins a word

    def __init__(
        self,
        *,
        vocab_size: int,
        pairs: Sequence[Pair],
        word_drop: float,
        word_blank: float,
        word_shuffle: int,
        back_translate_from: float,
        denoise_until: float,
        **keys: Any,
    ) -> None:
        first, second = self.languages = pairs[0]
        both_ways = [Pair(first, second), Pair(second, first)]
        super().__init__(vocab_size=vocab_size, pairs=both_ways, **keys)
        self.word_drop, self.word_blank, self.word_shuffle = word_drop, word_blank, word_shuffle
        self.back_translate_from, self.denoise_until = back_translate_from, denoise_until
        self.register_buffer("word_starts", torch.zeros(vocab_size, dtype=torch.bool))

    @torch.no_grad()
    def study(self, corpus: Corpus) -> None:
        """Initialise the embeddings cross-lingually, and bias each output to its own language."""
        self.word_starts.copy_(torch.tensor(corpus.vocabulary.word_starts()))
        texts = {bitext.pair.source: bitext.source.pieces for bitext in corpus.train}
        size, width = self.embeddings[self.languages.source].table.shape
        counts = {language: lexicon.Counts.of(pieces, size) for language, pieces in texts.items()}
        vectors = lexicon.shared_vectors(*counts.values(), size=size, width=width)
        for language, count in counts.items():
            table = self.embeddings[language].table
            table.lerp_(vectors.to(table), 0.8 * vectors.any(dim=1, keepdim=True).to(table))
            # Without this bias the first back-translations would be copies of their sources, and
            # the model would learn to copy.
            self.accents[language].bias.copy_(torch.where(count.pieces > 0, 0, -10))

    def loss(self, batch: Batch, smoothing: float) -> Tensor:
        own, sentences = batch.pair.source, batch.target
        if own != batch.pair.target:  # in validation
            return super().loss(batch, smoothing)
        loss, other = torch.zeros((), device=sentences.device), self._other(own)
        if batch.progress < max(self.denoise_until, self.back_translate_from):
            loss = loss + super().loss(
                Batch(batch.pair, self.noise(sentences), sentences), smoothing
            )
        if batch.progress >= self.back_translate_from:
            # On a CPU, bf16 does not pay for so few rows.
            with self.evaluating(), torch.autocast("cpu", enabled=False):
                found = self.translate(sentences, Pair(own, other), Search())
            source = pad([[*row[: sentences.size(1) * 3 // 2], END] for row in found], loss.device)
            loss = loss + super().loss(Batch(Pair(other, own), source, sentences), smoothing)
        return loss

    def noise(self, sentences: Tensor) -> Tensor:
        """Add noise to (batch, length): drop and blank whole words, and shuffle them locally."""
        words, is_word = self.word_starts[sentences].cumsum(dim=1), sentences > END
        shape = (3, len(sentences), sentences.size(1) + 1)
        # (3, batch, length): to blank, drop and move. The pieces of a word share their draws.
        draws = torch.rand(shape, device=words.device).gather(2, words.expand(3, -1, -1))
        noisy = sentences.masked_fill(is_word & (draws[0] < self.word_blank), UNKNOWN)
        noisy.masked_fill_(is_word & (draws[1] < self.word_drop), PAD)
        positions = words + draws[2] * (self.word_shuffle + 1)
        positions[noisy == END], positions[noisy == PAD] = 1e8, 1e9  # these sort last
        return noisy.gather(1, positions.argsort(dim=1, stable=True))

    def _other(self, language: str) -> str:
        return next(each for each in self.languages if each != language)
