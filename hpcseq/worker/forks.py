"""What a rank does so that its run can be forked, and when it starts from a parent's checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcseq.errors import UsageError
from hpcseq.runs import files
from hpcseq.runs.checkpoints import Inherited
from hpcseq.worker import context, warnings
from hpcseq.worker.hyperparameters import Hyperparameters
from hpcseq.worker.peers import Peers

_NO_STEP = "the fork had no step left to take; fork for more steps, or from an earlier --step"
_MAX_LINES = 10
_MAX_REASON = 500


class Start:
    """How a training starts. Every rank makes one, after the objects and before it loads them."""

    def __init__(self, objects: Mapping[str, Any], checkpoint: Path | None, peers: Peers) -> None:
        self.inherited = Inherited.read(checkpoint) if checkpoint else None
        self._rank = peers.rank
        run = context.run()
        is_empty = run and not (checkpoint or run.checkpoints.steps())
        if run and is_empty and run.exists and (parent := run.identity.parent):
            raise UsageError(
                f"the checkpoint that this run took from {parent.id} is damaged or gone; "
                "delete this run's folder, and fork again"
            )
        if run and (self.inherited or not checkpoint):
            self._made_with = Hyperparameters(objects)
            if self.inherited:
                self._made_with.before_fork()
            ranks = peers.gather(self._made_with.settings)
            if peers.rank == 0:
                ranks = ranks[:1] if all(each == ranks[0] for each in ranks) else ranks
                files.write_best_effort(run.hyperparameters_file, json.dumps(ranks).encode())

    def after_load(self) -> None:
        """Put back what a fork has changed. It does nothing after the run's own checkpoints."""
        if self.inherited:
            lines = self._made_with.keep_changed(self.inherited, self._rank)
            for line in lines[:_MAX_LINES] if self._rank == 0 else ():
                print(f"hpcseq: the fork continues with {line}", flush=True)


def changed_keys() -> list[str]:
    """Return the keys that a fork changes, for as long as it has saved no checkpoint of its own."""
    run = context.run()
    if not run or context.step_from_memory():
        return []
    mark = Inherited.read(run.checkpoints.path(run.checkpoints.last_step()))
    return list(mark.changes) if mark else []


def report_no_step() -> None:
    """Warn of a fork that ends without training. The built-in trainer's does so only to test."""
    if (run := context.run()) and run.exists and run.identity.command:
        warnings.report("no_step", _NO_STEP)


def misfit(what: str, reason: object) -> UsageError:
    """Return the error for a parent's checkpoint that cannot be loaded. No restart follows it."""
    text = " ".join(str(reason).split())[:_MAX_REASON].rstrip(".")
    return UsageError(
        f"the parent's checkpoint does not fit {what} ({text}); "
        "fork with keys that leave its shape as it is"
    )
