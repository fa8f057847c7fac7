"""Chooses the sentences of each training step, as a function of the seed and the step alone.

So a resume needs no stored position in the data, and a step is the same on any number of ranks.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hpcseq.seq.bitext import Bitext

_DRAWS_PER_ROUND = 1000
_SUB_BATCH_TOKENS = 4096  # at most, so that a large step mixes lengths


class SubBatch(NamedTuple):
    """Sentences of one language pair and of similar length. A step has one or more of these."""

    bitext: Bitext  # the text that they come from
    rows: np.ndarray  # their line numbers in it, counted from 0

    @property
    def pieces(self) -> int:
        """The number of target pieces, without padding."""
        return int(self.bitext.target.lengths(self.rows).sum())


class Schedule:
    """The sub-batches of every step, which together have about `tokens` tokens.

    A step has several sub-batches if it is large, or if there are several language pairs. Each
    draws its own pair, with probabilities flattened by `temperature`.
    """

    def __init__(self, bitexts: Sequence[Bitext], tokens: int, temperature: float, seed: int):
        self._sub_batches = max(min(2, len(bitexts)), math.ceil(tokens / _SUB_BATCH_TOKENS))
        self._seed = seed
        self._streams = [
            Stream(bitext, tokens // self._sub_batches, (seed, index))
            for index, bitext in enumerate(bitexts)
        ]
        sizes = np.array([len(bitext) for bitext in bitexts])
        weights = (sizes / sizes.max()) ** (1 / temperature)
        # Pairs are drawn in rounds, in which each comes up exactly as often as its quota says.
        # So a stream's position can be computed without replaying earlier rounds.
        self._quotas = np.ceil(_DRAWS_PER_ROUND * weights / weights.sum()).astype(int)
        self._draws = np.repeat(np.arange(len(bitexts)), self._quotas)

    def at(self, step: int) -> list[SubBatch]:
        """Return the sub-batches of a step, counted from 1."""
        return [
            self._sub_batch((step - 1) * self._sub_batches + each)
            for each in range(self._sub_batches)
        ]

    def _sub_batch(self, number: int) -> SubBatch:
        rounds, position = divmod(number, len(self._draws))
        draws = self._draws[_permutation(len(self._draws), self._seed, rounds)[: position + 1]]
        pair = int(draws[-1])
        return self._streams[pair].at(rounds * self._quotas[pair] + (draws[:-1] == pair).sum())


class Stream:
    """The endless sequence of one bitext's sub-batches, shuffled anew in each epoch.

    `keys` seed the shuffling, which needs no memory per sentence. Its length is that of one epoch.
    """

    def __init__(self, bitext: Bitext, tokens: int, keys: tuple[int, ...] = ()) -> None:
        self._bitext, self._keys = bitext, keys
        self._cuts = batch_bounds(
            zip(bitext.bucket_ends.tolist(), bitext.bucket_lengths, strict=True), tokens
        )

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def at(self, number: int) -> SubBatch:
        """Return the sub-batch with this number, counted from 0 across all epochs."""
        epoch, position = divmod(int(number), len(self))
        chosen = _permutation(len(self), *self._keys, epoch)[position]
        positions, ends = np.arange(*self._cuts[chosen : chosen + 2]), self._bitext.bucket_ends
        buckets = ends.searchsorted(positions, side="right")
        for bucket in np.unique(buckets):  # shuffle among sentences of the same lengths
            start = ends[bucket - 1] if bucket else 0
            inside = buckets == bucket
            keys = (*self._keys, epoch, bucket)
            positions[inside] = start + _permute(
                positions[inside] - start, ends[bucket] - start, keys
            )
        return SubBatch(self._bitext, np.asarray(self._bitext.rows[positions]))


def batch_bounds(groups: Iterable[tuple[int, int]], tokens: int) -> list[int]:
    """Divide sentences that are sorted by length into batches, and return the batches' bounds.

    A batch has at most `tokens` tokens once it is padded, or else a single sentence. `groups` has
    an (end index, length) for each group of equally long sentences, the shortest first.
    """
    cuts, done = [0], 0
    for end, length in groups:
        room = max(1, tokens // length)
        while end - cuts[-1] > room:
            cuts.append(max(done, cuts[-1] + room))
        done = end
    return [*cuts, done] if done else cuts


def micro_batches(
    sub_batches: Sequence[SubBatch], first: int, last: int, count: int
) -> Iterator[SubBatch]:
    """Split a step into `count` equal parts, and yield those in `range(first, last)`.

    A part that spans several sub-batches is yielded as one micro-batch for each.
    """
    for index, (bitext, rows) in enumerate(sub_batches):
        owners = (
            (index * len(rows) + np.arange(len(rows))) * count // (len(sub_batches) * len(rows))
        )
        for part in range(first, last):
            if len(own := rows[owners == part]):
                yield SubBatch(bitext, own)


@lru_cache(maxsize=256)
def _permutation(size: int, *keys: int) -> np.ndarray:
    return np.random.default_rng([size, *keys]).permutation(size)


def _permute(positions: np.ndarray, size: int, keys: tuple[int, ...]) -> np.ndarray:
    """Apply a seeded permutation of `range(size)` to some positions, without building all of it."""
    stride, shift = np.random.default_rng(keys).integers(size, size=2)
    while math.gcd(stride, size) != 1:
        stride += 1
    permuted: np.ndarray = (positions * stride + shift) % size
    return permuted
