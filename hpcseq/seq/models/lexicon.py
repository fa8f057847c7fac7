"""Learns cross-lingual embeddings from unrelated texts in two languages, to start `Unsupervised`.

Pieces that translate each other have similar co-occurrence patterns (Rapp, 1995). The pieces that
both texts contain give a first dictionary. Comparing co-occurrences through that dictionary gives a
better one, and repeating this soon converges.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hpcseq.seq.vocabulary import END

_MAX_PIECES = 5_000_000  # read of each text
_COMMON = 1500  # this many of each language's most frequent pieces get a vector
_CONTEXTS = 600  # and this many serve as the contexts that describe them
_WINDOW = 8  # pieces up to this far apart co-occur
_ROUNDS = 30


class Counts(NamedTuple):
    """The frequencies and co-occurrences of the pieces in one language's text."""

    pieces: Tensor  # (vocabulary,): how often each occurs
    common: Tensor  # (common,): piece ids, the most frequent first
    cooccurrence: Tensor  # (3, common, contexts): PPMI with the previous, next and nearby pieces

    @classmethod
    def of(cls, text: np.ndarray, size: int) -> "Counts":
        """Count a stream of piece ids, from a vocabulary of this size."""
        stream = torch.from_numpy(text[:_MAX_PIECES].astype(np.int64))
        pieces = stream.bincount(minlength=size)
        count = min(_COMMON, int((pieces > 0).sum()))
        common = pieces.argsort(descending=True, stable=True)[:count]
        sentence = (stream == END).cumsum(0) - (stream == END).long()  # each piece's line number
        # Each piece's index in `common`, or `count` for a rare one.
        ranks = torch.full((size,), count).scatter(0, common, torch.arange(count))[stream]

        def bigrams(distance: int) -> Tensor:
            """Count (common, common) how often one piece comes this far after another."""
            pairs = ranks[:-distance] * (count + 1) + ranks[distance:]
            if distance > 1:
                pairs = pairs[sentence[:-distance] == sentence[distance:]]
            return pairs.bincount(minlength=(count + 1) ** 2).view(count + 1, -1)[:-1, :-1].float()

        after, near = bigrams(1), torch.stack([bigrams(n) for n in range(1, _WINDOW + 1)]).sum(0)
        tables = [_ppmi(each[:, :_CONTEXTS]) for each in (after.T, after, near + near.T)]
        return cls(pieces, common, torch.stack(tables))


def shared_vectors(first: Counts, second: Counts, *, size: int, width: int) -> Tensor:
    """Return embeddings (size, width): a unit vector for each common piece, and else zeros."""
    match = _match(first, second)[: first.cooccurrence.size(2), : second.cooccurrence.size(2)]
    rows = [_profile(first.cooccurrence @ match), _profile(second.cooccurrence @ match.T @ match)]
    joint = torch.cat([each - each.mean(dim=0) for each in rows])
    left, singular_values, _ = torch.svd_lowrank(joint, min(width, *joint.shape), niter=4)
    vectors = F.pad(left * singular_values.sqrt(), (0, width - len(singular_values)))
    owners = torch.cat([first.common, second.common])
    weights = torch.cat([first.pieces[first.common], second.pieces[second.common]])[:, None]
    return F.normalize(
        torch.zeros(size, width).index_add(0, owners, F.normalize(vectors) * weights)
    )


def _match(first: Counts, second: Counts) -> Tensor:
    """Return a soft dictionary (common, common) from the first language to the second."""
    rates = [(each.pieces / each.pieces.sum())[each.common].log() for each in (first, second)]
    rate_gap = (rates[0][:, None] - rates[1]).abs()
    same = (first.common[:, None] == second.common) * (-rate_gap).exp()
    match = same + _sinkhorn(-4 * rate_gap)
    for _ in range(_ROUNDS):
        known = match[: first.cooccurrence.size(2), : second.cooccurrence.size(2)]
        similarity = _profile(first.cooccurrence @ known) @ _profile(second.cooccurrence).T
        match = _sinkhorn(50 * (similarity + 0.1 * same - 0.05 * rate_gap))
    return match


def _ppmi(counts: Tensor) -> Tensor:
    """Return the positive pointwise mutual information, smoothed where counts are small."""
    expected = counts.sum(1, keepdim=True) * counts.sum(0) / counts.sum().clamp(min=1)
    return ((counts + 1) / (expected + 1)).log().clamp(min=0)


def _profile(cooccurrence: Tensor) -> Tensor:
    """Normalise (3, common, contexts), and join it into unit vectors (common, 3 * contexts)."""
    return F.normalize(F.normalize(cooccurrence, dim=2).transpose(0, 1).flatten(1))


def _sinkhorn(scores: Tensor) -> Tensor:
    """Turn scores into weights that add up to about 1 in each row and in each column."""
    weights = scores.clamp(min=scores.max() - 60).softmax(dim=1)
    for _ in range(10):
        weights = F.normalize(F.normalize(weights, p=1, dim=0, eps=1e-30), p=1, dim=1, eps=1e-30)
    return weights
