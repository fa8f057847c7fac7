"""State that differs between ranks: finding it, and keeping each rank's own in a checkpoint.

Rank 0 saves its whole state. Another rank saves the objects in which it differs, less the tensors
that it has in common with rank 0. Ranks that agree on an object share the first one's file.
"""

import copy
import hashlib
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpcseq.runs.checkpoints import RankIndex
from hpcseq.worker.checkpoint import checksums, flattening
from hpcseq.worker.checkpoint.state import address, is_sharded, parameters_of, tensors_by_path
from hpcseq.worker.peers import Peers
from hpcseq.worker.warnings import warn

Mesh = tuple[int, ...]  # the ranks that a DTensor is spread over


class Summary(NamedTuple):
    """What a rank tells rank 0 of one object."""

    digest: bytes  # of all but the DTensors' values
    weights: bytes  # a digest of the parameters or the optimiser's state among that
    shards: dict[Mesh, bytes]  # a digest of its DTensors on each mesh that leaves some rank out
    is_empty: bool


def compare(
    objects: Mapping[str, Any], states: Mapping[str, Any], peers: Peers, digests: "Digests"
) -> tuple[RankIndex | None, dict[str, Any]]:
    """Return where each rank's state goes, and what this rank must save. Every rank calls it.

    The index is None if rank 0's state serves for all.
    """
    if peers.size == 1:
        return None, {}
    parameters = {address(each) for each in parameters_of(objects)}
    mine = {
        name: _summary(objects[name], state, digests, parameters, peers.size)
        for name, state in states.items()
    }
    index, firsts = None, {}
    summaries = peers.gather(mine)
    if peers.rank == 0 and (index := _index(summaries)):
        firsts = {name: digests.by_path(states.get(name)) for name in index.owners}
    index, firsts = peers.broadcast((index, firsts))
    own = {}
    for name, owners in index.owners.items() if index and peers.rank else ():
        if owners[peers.rank] == peers.rank:
            alike = digests.by_path(states[name]).items() & firsts[name].items()
            own[name] = without(states[name], sorted(path for path, _ in alike))
    return index, own


def without(state: Any, shared: list[str]) -> dict[str, Any]:
    """Return an object's entry for a rank's file, without the tensors it shares with rank 0."""
    return {"state": _replaced(state, dict.fromkeys(shared)), "shared": shared}


def completed(entry: Mapping[str, Any], first: Any) -> Any:
    """Undo `without`, given rank 0's state of the object."""
    tensors = dict(tensors_by_path(first))
    return _replaced(entry["state"], {path: tensors[path] for path in entry["shared"]})


def shard_key(key: str, shard: Any, index: RankIndex | None) -> str:
    """Return a DTensor's name in `shards/`. Pipeline stages use one path for several tensors."""
    for name, owners in index.meshes.items() if index else ():
        if key.startswith(f"[{name!r}]") and (owner := owners.get(_label(_mesh(shard)))):
            return f"{key}@{owner}"
    return key


def _replaced(state: Any, tensors: Mapping[str, Any], path: str = "") -> Any:
    if path in tensors:
        return tensors[path]
    if type(state) in (list, tuple):
        return type(state)(_replaced(each, tensors, f"{path}[{n}]") for n, each in enumerate(state))
    if isinstance(state, dict):
        state = copy.copy(state)  # with the `_metadata` that a module's state has
        for key, value in state.items():
            state[key] = _replaced(value, tensors, f"{path}[{key!r}]")
    return state


class Digests:
    """Reads each tensor once, for as long as the tensors live."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, bytes]] = {}

    def of(self, tensor: Tensor) -> bytes:
        if is_sharded(tensor):
            return f"{tensor.dtype}{tuple(tensor.shape)}".encode()
        if id(tensor) not in self._known:
            self._known[id(tensor)] = tensor, checksums.digest(tensor)
        return self._known[id(tensor)][1]

    def by_path(self, state: Any) -> dict[str, bytes]:
        return {path: self.of(t) for path, t in tensors_by_path(state) if not is_sharded(t)}


def _summary(item: Any, state: Any, digests: Digests, parameters: set[int], size: int) -> Summary:
    structure, tensors = flattening.flatten(state)
    if isinstance(item, torch.optim.Optimizer):
        weights = [each for each in tensors if each.ndim]
    else:
        weights = [each for each in tensors if address(each) in parameters]
    shards: dict[Mesh, list[bytes]] = {}
    for path, each in tensors_by_path(state):
        if is_sharded(each) and len(mesh := _mesh(each)) < size:
            local = each.to_local()  # type: ignore[attr-defined]
            shards.setdefault(mesh, []).extend([path.encode(), checksums.digest(local)])
    is_empty = state is None or (isinstance(state, dict) and not state)
    is_bare_module = isinstance(item, nn.Module) and next(item.parameters(), None) is None
    return Summary(
        _hash([structure, *map(digests.of, tensors)]),
        _hash(list(map(digests.of, weights))),
        {mesh: _hash(parts) for mesh, parts in shards.items()},
        is_empty and not is_bare_module,
    )


def _index(ranks: list[dict[str, Summary]]) -> RankIndex | None:
    index = RankIndex(len(ranks))
    for name in dict.fromkeys(name for summaries in ranks for name in summaries):
        held = {rank: summaries[name] for rank, summaries in enumerate(ranks) if name in summaries}
        if [rank for rank, each in held.items() if not each.is_empty] == [0] and len(held) > 1:
            _warn_of_gathered(name)  # as torch gathers a full state dict, for rank 0 to hand out
            continue
        first_with: dict[bytes, int] = {}
        owners = {rank: first_with.setdefault(each.digest, rank) for rank, each in held.items()}
        if any(owners.values()):
            index.owners[name] = [owners.get(rank, 0) for rank in range(len(ranks))]
        if meshes := _mesh_owners(held):
            index.meshes[name] = meshes
        weights = {each.weights for each in held.values()}
        if meshes or len(weights) > 1 or len(held) < len(ranks):
            index.partitioned.append(name)
    return index if index.owners or index.partitioned else None


@cache
def _warn_of_gathered(name: str) -> None:
    warn(
        f"only rank 0 has a state of {name}, so a resume gives that to every rank; if the others' "
        "empty state is their own, have state_dict() wrap it in a dict"
    )


def _mesh_owners(held: Mapping[int, Summary]) -> dict[str, int]:
    """Return, for each mesh whose DTensors are not rank 0's, the lowest rank that has them."""
    first_with: dict[object, int] = {}
    owners = {}
    for mesh in sorted({mesh for each in held.values() for mesh in each.shards}, key=min):
        content = tuple(held[rank].shards.get(mesh) for rank in mesh if rank in held)
        if owner := first_with.setdefault(content, min(mesh)):
            owners[_label(mesh)] = owner
    return owners


def _mesh(shard: Any) -> Mesh:
    return tuple(shard.device_mesh.mesh.flatten().tolist())


def _label(mesh: Mesh) -> str:
    return ",".join(map(str, mesh))


def _hash(parts: list[bytes]) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=16).digest()
