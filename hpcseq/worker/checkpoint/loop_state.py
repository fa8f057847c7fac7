"""What a `Loop` saves besides the program's objects, and `loop.pt`, the file that holds it."""

from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from hpcseq.runs.checkpoints import LOOP_FILE
from hpcseq.worker import exactness, loaders, randomness
from hpcseq.worker.checkpoint import state
from hpcseq.worker.position import Position
from hpcseq.worker.progress import Best


class LoopState:
    """One rank's random generators and place in the data. The keys of its dicts are stored."""

    def __init__(self, objects: state.Objects, keeps_randomness: bool = True) -> None:
        self.keeps_randomness = keeps_randomness
        self.position = Position()
        self.loader: Any = None  # of this epoch, once `Loop.batches` has been given it
        self.persistent_workers = loaders.PersistentWorkers()
        self.accumulation = exactness.Accumulation(objects.values())

    def for_checkpoint(self) -> dict[str, Any]:
        """Return a full copy, which later steps leave as it is."""
        position = deepcopy(vars(self.position))
        if loaders.is_stateful(self.loader):
            position["loader_state"] = deepcopy(self.loader.state_dict())
        return self._with(position) | {"is_accumulating": self.accumulation.is_under_way}

    def for_every_step(self) -> dict[str, Any]:
        """Return what a just-in-time checkpoint needs, which is cheap enough for every step."""
        return self._with(self.position.without_draws(self.loader))

    def _with(self, position: dict[str, Any]) -> dict[str, Any]:
        return {
            "random": randomness.capture() if self.keeps_randomness else None,
            "position": position,
            "started": self.persistent_workers.started(),
        }


class LoopFile(NamedTuple):
    """The content of a checkpoint's `loop.pt`."""

    ranks: list[dict[str, Any]]  # from each rank's `LoopState`
    best: Best
    metrics: dict[str, float]  # of the checkpoint's step, if rank 0 may not have written them

    @classmethod
    def read(cls, folder: Path) -> "LoopFile":
        content = state.read(folder / LOOP_FILE)
        return cls(content["ranks"], Best(*content["best"]), content["metrics"])

    @property
    def content(self) -> dict[str, Any]:
        """What is stored: plain types only, since loading unpickles no class."""
        return {"ranks": self.ranks, "best": tuple(self.best), "metrics": self.metrics}

    def write(self, folder: Path) -> None:
        state.write(self.content, folder / LOOP_FILE)
