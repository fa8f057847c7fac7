"""Which rank reads which blocks of a checkpoint, where all of them share its hashing."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from hpcseq.runs.manifest import Piece

# The names that a `Loop`, torch.distributed.checkpoint, DeepSpeed and Hugging Face give to the
# file of one rank.
_OWN_FILE = re.compile(r"^ranks/(\d+)\.pt$")
_SHARD = re.compile(r"(?:\b__|zero_pp_rank_|\brng_state_)(\d+)[_.]")


def of_rank(
    blocks: Mapping[str, range], rank: int, size: int, helpers: Sequence[int] | None = None
) -> list[Piece]:
    """Return one rank's share of these files' blocks. It has at most one piece of each file.

    A file of one rank goes to that rank, which has written it or will load it. The others are
    divided evenly among the `helpers`, by default all ranks, in the order of the ranks.
    """
    owners = _owners(blocks, size)
    helpers = range(size) if helpers is None else helpers
    share = [(name, blocks[name]) for name, owner in owners.items() if owner == rank]
    if rank in helpers:
        rest = [(name, block) for name in blocks if name not in owners for block in blocks[name]]
        place = helpers.index(rank)
        start, stop = (len(rest) * n // len(helpers) for n in (place, place + 1))
        share += as_pieces(rest[start:stop])
    return share


def as_pieces(blocks: Iterable[tuple[str, int]]) -> list[Piece]:
    """Join the blocks that follow each other in a file."""
    pieces = []
    for (name, _), run in itertools.groupby(enumerate(blocks), lambda b: (b[1][0], b[1][1] - b[0])):
        numbers = [block for _, (_, block) in run]
        pieces.append((name, range(numbers[0], numbers[-1] + 1)))
    return pieces


def _owners(names: Iterable[str], size: int) -> dict[str, int]:
    own = {name: int(found[1]) for name in names if (found := _OWN_FILE.search(name))}
    shards = {name: int(found[1]) for name in names if (found := _SHARD.search(name))}
    if max(shards.values(), default=0) != size - 1:  # they will be cut anew
        shards = {}
    return {name: rank for name, rank in own.items() if rank < size} | shards
