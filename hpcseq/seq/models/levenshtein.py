"""The Levenshtein Transformer of Gu, Wang and Zhao (2019), which translates by editing a draft.

A draft runs from START to END. UNKNOWN serves as the paper's placeholder: a piece yet to be chosen.
"""

from itertools import compress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from rapidfuzz.distance import LCSseq
from torch import Tensor, nn

from hpcseq.seq.batches import pad
from hpcseq.seq.loss import cross_entropy
from hpcseq.seq.models import END, PAD, START, Batch, Model, Pair, Search
from hpcseq.seq.models.layers import Embedding
from hpcseq.seq.models.transformer import Decoder, Encoder, Sizes
from hpcseq.seq.search import longest_output
from hpcseq.seq.vocabulary import UNKNOWN

_MAX_INSERTED = 255  # into one gap, in one round
_FULLY_MASKED = 0.15  # the fraction of training sentences in which every piece is masked


class Edits(NamedTuple):
    """The deletions and insertions that turn a draft into its target."""

    kept: list[bool]  # for each piece of the draft, whether it stays
    inserted: list[int]  # how many pieces to insert after each kept piece but the last


def expert(draft: list[int], target: list[int]) -> Edits:
    """Return the fewest edits that turn a draft into its target: the paper's expert policy.

    Both must begin with START and end with END.
    """
    kept, positions = [True, *[False] * (len(draft) - 2), True], [0]
    for here, there, size in LCSseq.editops(draft[1:-1], target[1:-1]).as_matching_blocks():
        kept[here + 1 : here + 1 + size] = [True] * size
        positions += range(there + 1, there + 1 + size)
    following = [*positions[1:], len(target) - 1]
    return Edits(
        kept, [after - before - 1 for before, after in zip(positions, following, strict=True)]
    )


class Levenshtein(Model):
    """A Transformer with three heads on one non-causal decoder.

    `keeping` is the deletion classifier, `inserting` the placeholder classifier, and the tied
    embedding the token classifier.
    """

    def __init__(self, *, vocab_size: int, rounds: int, gap_penalty: float, **keys: float) -> None:
        super().__init__()
        sizes = Sizes(**keys)  # type: ignore[arg-type]
        self.rounds, self.gap_penalty = rounds, gap_penalty
        self.embedding = Embedding(vocab_size, sizes.width)
        self.encoder, self.decoder = Encoder(sizes), Decoder(sizes)
        self.keeping = nn.Linear(sizes.width, 2)
        self.inserting = nn.Linear(2 * sizes.width, _MAX_INSERTED + 1)

    def loss(self, batch: Batch, smoothing: float) -> Tensor:
        """Sum the three heads' losses. Each imitates the expert, on noisy or predicted drafts."""
        state, device = self._start(batch.source), batch.source.device
        whole = F.pad(batch.target, (1, 0), value=START)  # (batch, length)

        # Token prediction: fill the placeholders that mask a random part of the target.
        rates = torch.rand(len(whole), 1, device=device) / (1 - _FULLY_MASKED)
        is_masked = (torch.rand(whole.shape, device=device) < rates) & (whole > END)
        with_placeholders = whole.masked_fill(is_masked, UNKNOWN)
        logits = self.embedding.logits(self._decode(with_placeholders, state)[is_masked])
        loss = cross_entropy(logits, whole[is_masked], smoothing)

        # Deletion: remove the wrong ones among those guesses.
        guessed = with_placeholders.masked_scatter(is_masked, _best_pieces(logits.detach()))
        drafts, targets = _unpadded(guessed), _unpadded(whole)
        kept = [expert(*rows).kept for rows in zip(drafts, targets, strict=True)]
        loss += _head_loss(self.keeping(self._decode(guessed, state)), kept)

        # Insertion: even rows lack the masked pieces, and odd rows the wrong guesses.
        drafts[::2] = _unpadded(whole.masked_fill(is_masked, PAD))[::2]
        for row in range(1, len(drafts), 2):
            drafts[row] = list(compress(drafts[row], kept[row]))
        inserted = [expert(*rows).inserted for rows in zip(drafts, targets, strict=True)]
        return loss + _head_loss(self._insertion_logits(pad(drafts, device), state), inserted)

    def translate(self, source: Tensor, pair: Pair, search: Search) -> list[list[int]]:
        """Edit each draft until it stops changing, for at most `rounds` rounds, with no beam."""
        state, limits = self._start(source), longest_output(source)
        results, live = [[START, END] for _ in source], list(range(len(source)))
        for _ in range(self.rounds):
            draft = pad([results[index] for index in live], source.device)
            edited = self._edit(draft, [each[live] for each in state], limits[live])
            changed = {i: row for i, row in zip(live, edited, strict=True) if row != results[i]}
            results = [changed.get(index, row) for index, row in enumerate(results)]
            live = list(changed)
            if not live:
                break
        return [row[1:-1] for row in results]

    def _edit(self, draft: Tensor, state: list[Tensor], limits: Tensor) -> list[list[int]]:
        """Run one round on drafts (batch, length): delete, insert placeholders, and fill them."""
        is_deleted = (self.keeping(self._decode(draft, state)).argmax(dim=2) == 0) & (draft > END)
        draft = pad(_unpadded(draft.masked_fill(is_deleted, PAD)), draft.device)

        logits = self._insertion_logits(draft, state).float()
        logits[:, :, 0] -= self.gap_penalty
        counts = logits.argmax(dim=2) * (draft[:, 1:] != PAD)
        room = (limits - (draft > END).sum(dim=1))[:, None]
        shifts = F.pad(counts.cumsum(dim=1).minimum(room), (1, 0))
        positions = torch.arange(draft.size(1), device=draft.device) + shifts
        with_placeholders = draft.new_full((len(draft), int(positions.max()) + 1), UNKNOWN)
        with_placeholders[
            torch.arange(with_placeholders.size(1), device=draft.device) > positions[:, -1:]
        ] = PAD
        with_placeholders.scatter_(1, positions, draft)
        logits = self.embedding.logits(
            self._decode(with_placeholders, state)[with_placeholders == UNKNOWN]
        )
        return _unpadded(
            with_placeholders.masked_scatter(with_placeholders == UNKNOWN, _best_pieces(logits))
        )

    def _start(self, source: Tensor) -> list[Tensor]:
        return self.decoder.start(*self.encoder(source, self.embedding))

    def _decode(self, draft: Tensor, state: list[Tensor]) -> Tensor:
        """Return the decoder's output (batch, length, width), with no causal mask."""
        x: Tensor = self.decoder(self.embedding(draft), state, (draft != PAD)[:, None, None])[0]
        return x

    def _insertion_logits(self, draft: Tensor, state: list[Tensor]) -> Tensor:
        """Return the logits (batch, length - 1, counts) of how many pieces each gap needs."""
        x = self._decode(draft, state)
        logits: Tensor = self.inserting(torch.cat([x[:, :-1], x[:, 1:]], dim=2))
        return logits


def _unpadded(padded: Tensor) -> list[list[int]]:
    return [[piece for piece in row if piece != PAD] for row in padded.tolist()]


def _best_pieces(logits: Tensor) -> Tensor:
    """Return the likeliest piece of each row of logits, leaving out the reserved ones."""
    return logits[:, END + 1 :].argmax(dim=1) + END + 1


def _head_loss(logits: Tensor, choices: list[list[int]] | list[list[bool]]) -> Tensor:
    """Return the summed cross-entropy of logits (batch, length, classes) and ragged labels."""
    # PAD is 0, so shifting by one makes the padding -1.
    wanted = pad([[each + 1 for each in row] for row in choices], logits.device) - 1
    wanted = wanted.clamp(max=logits.size(2) - 1).flatten()
    return F.cross_entropy(logits.flatten(0, 1).float(), wanted, ignore_index=-1, reduction="sum")
