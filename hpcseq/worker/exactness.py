"""Telling the user why a resumed run will not repeat the undisturbed one bit for bit."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder
from hpcseq.worker import loaders, warnings
from hpcseq.worker.digest import digest

SHARED_GENERATOR = (
    "the loader and the steps draw from the same random generator, and the checkpoint could not "
    "hold all those draws; give the loader num_workers=1 or a generator of its own"
)
TOP_NOT_SAVED = (
    "the code at the top of the epoch draws random numbers, and an earlier release saved the "
    "checkpoint without them"
)
TOP_LEFT_EARLY = (
    "the code at the top of the resumed epoch ran again, and this time did not reach "
    "loop.batches(); decide on stopping at the end of an epoch"
)
_OWN_ITERATOR = (
    "the steps read a DataLoader that has started over; loop with loop.epochs() and "
    "loop.batches(), or give the Loop a loader that has a state_dict"
)
_GRADIENTS = (
    "the checkpoint's step made no update, and its gradients were not saved; with gradient "
    "accumulation, make each step a whole update"
)
_DDP_BUCKETS = (
    "DistributedDataParallel regroups its buckets after its first step, so three or more ranks "
    "now sum in another order; pass find_unused_parameters=True"
)
_NEXT_BATCHES_KEPT = 4
_EARLY_EPOCHS = 3  # enough to tell whether epochs begin alike, even if epoch 1 was resumed
_reasons: list[str] = []


def report(reason: str) -> None:
    """Say "not exact" in the log, `status` and `why`, with this attempt's reasons so far."""
    if reason not in _reasons:
        _reasons.append(reason)
        warnings.report("not_exact", ". Also, ".join(_reasons))


def other_batch(which: str, finding: str = "is not what it was before the restart") -> str:
    """Return the reason to report for a batch that differs."""
    return (
        f"{which} {finding}; the data must follow from the epoch, the global generators and the "
        "loader's own, and not from the weights, an earlier in-place shuffle, another generator "
        "or what workers drew before"
    )


def other_ranks(saved: int, now: int) -> str:
    """Return the reason to report when the number of ranks has changed."""
    return f"the number of ranks was {saved} at the checkpoint, and is now {now}"


def check_checkpoint(ranks: Sequence[dict[str, Any]], size: int) -> None:
    """Report what shows before the first step, given each rank's own state in the checkpoint."""
    if len(ranks) != size:
        report(other_ranks(len(ranks), size))
    if any(own.get("is_accumulating") for own in ranks):
        report(_GRADIENTS)


def check_own_iterators(read_before: list[int]) -> None:
    """Report a `DataLoader` that has started over, once a resume's first step is done.

    `read_before` is `loaders.batches_read()` from before that step.
    """
    if max(read_before, default=0) > 1:  # the program has found its place by itself
        return
    if sum(loaders.batches_read()) > sum(read_before):
        report(_OWN_ITERATOR)


def check_ddp() -> None:
    """Report a DDP wrapper that will sum in another order than before.

    This looks at every live wrapper, since many programs give the Loop only the model inside.
    """
    wrappers = loaders.live(DistributedDataParallel, *DistributedDataParallel.__subclasses__())
    if any(map(_regroups_buckets, wrappers)):
        report(_DDP_BUCKETS)


def _regroups_buckets(module: DistributedDataParallel) -> bool:
    if module.process_group.size() < 3:
        return False  # a sum of two has only one order
    return module.static_graph or not module.find_unused_parameters


class Accumulation:
    """Tells whether a step has left gradients for a later step's update."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._optimizers = [item for item in objects if isinstance(item, torch.optim.Optimizer)]
        self._has_updated = self.is_under_way = False

    def watch(self) -> RemovableHandle:
        """Hook all optimisers, since wrappers such as accelerate's take no hooks of their own."""
        return register_optimizer_step_post_hook(self._note_update)

    def end_step(self) -> None:
        self.is_under_way = not self._has_updated and self._has_gradients()
        self._has_updated = False

    def end_epoch(self) -> None:
        """Note whether the code at an epoch's end has applied the gradients that were left."""
        self.is_under_way &= not self._has_updated and self._has_gradients()
        self._has_updated = False

    def _has_gradients(self) -> bool:
        groups = (group for each in self._optimizers for group in each.param_groups)
        return any(each.grad is not None for group in groups for each in group["params"])

    def _note_update(self, *_: object) -> None:
        self._has_updated = True


class NextBatch:
    """Checks that the batch after a checkpoint is the one that came after it the first time.

    That is the only evidence where no batches are read again: between epochs, and with a loader
    that keeps its own state.
    """

    def __init__(self, run: RunFolder | None) -> None:
        self._file = run.dir / ".next-batches.json" if run else None
        self._digests: dict[int, int] = {}  # by the checkpoint's step
        self._unchecked_step: int | None = None
        self._repeating_epoch: int | None = None

    def record(self, step: int, batch: object) -> None:
        if self._file:
            older = sorted(each for each in self._digests.items() if each[0] < step)
            self._digests = dict([*older, (step, digest(batch))][-_NEXT_BATCHES_KEPT:])
            files.write_best_effort(self._file, msgspec.json.encode(self._digests))

    def check(self, step: int, batch: object) -> None:
        if self._file:
            with suppress(OSError, msgspec.DecodeError):
                text = files.read_bytes(self._file)
                self._digests = msgspec.json.decode(text, type=dict[int, int])
            if step not in self._digests:
                self._unchecked_step = step
            elif self._digests[step] != digest(batch):
                report(other_batch(f"the batch of step {step + 1}"))
            self.record(step, batch)

    def check_first(self, step: int, epoch: int, batch: object, early: dict[int, int]) -> None:
        """Report an epoch whose first batch repeats epoch 0's, though other epochs begin otherwise.

        That is the only check left if the last attempt died before this batch. `early` holds the
        digest of each early epoch's first batch, and is updated here.
        """
        if not self._file:
            return
        if epoch < _EARLY_EPOCHS:
            early[epoch] = digest(batch)
        if epoch and step == self._unchecked_step and early.get(0) == digest(batch):
            self._repeating_epoch = epoch
        if self._repeating_epoch and len(set(early.values())) > 1:
            report(other_batch(f"batch 1 of epoch {self._repeating_epoch}", "repeats epoch 0's"))
