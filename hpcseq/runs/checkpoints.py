"""Checkpoints as folders that appear whole or not at all, and can tell when they are damaged."""

import hashlib
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hpcseq.runs import files
from hpcseq.runs.records import Stored, refuse_newer

FORMAT = 1
OBJECTS_FILE = "objects.pt"  # the state of the model, the optimiser and the like
LOOP_FILE = "loop.pt"  # each rank's random state and place in the data, and the best score
SHARDS_DIR = "shards"  # the DTensors among the objects
_BEST = "best.txt"  # the step with the lowest score so far
_FORMAT_AGAIN = "format.txt"  # tells a newer format from a flipped bit in the manifest
_MANIFEST = "manifest.json"


class Manifest(Stored):
    step: int
    sha256: dict[str, str]


@dataclass(frozen=True)
class Checkpoints:
    dir: Path

    def path(self, step: int) -> Path:
        return self.dir / f"{step:08d}"

    def steps(self) -> list[int]:
        return files.numbered(self.dir)

    def has(self, step: int) -> bool:
        return files.exists(self.path(step))

    def last_step(self) -> int:
        return max(self.steps(), default=0)

    def draft(self, step: int, staging: Path) -> Path:
        """The folder to fill before a `commit`."""
        return staging / self.path(step).name

    def commit(self, step: int, staging: Path, best: int = 0) -> None:
        draft = self.draft(step, staging)
        (draft / _FORMAT_AGAIN).write_text(str(FORMAT))
        if best:
            (draft / _BEST).write_text(str(best))
        written = sorted(path for path in draft.rglob("*") if path.is_file())
        for path in written:
            files.sync(path)
        sums = {str(path.relative_to(draft)): sha256(path) for path in written}
        files.write(draft / _MANIFEST, files.as_json(Manifest(FORMAT, step, sums)))
        files.refresh(self.dir)
        self.dir.mkdir(exist_ok=True)
        files.publish(draft, self.path(step))

    def newest_sound(self, staging: Path) -> int | None:
        """The step to resume from. Damaged checkpoints on the way to it are set aside."""
        for step in reversed(self.steps()):
            damage = self.damage(step)
            if damage is None:
                return step
            aside = self.path(step).with_suffix(".damaged")
            print(f"hpcseq: warning: passing over {aside}: {damage}", file=sys.stderr, flush=True)
            taken = files.move(self.path(step), staging / aside.name)
            shutil.rmtree(aside, ignore_errors=True)
            files.move(taken, aside)
        return None

    def damaged(self) -> list[Path]:
        return sorted(self.dir.glob("*.damaged"))

    def best_as_of(self, step: int) -> int:
        file = self.path(step) / _BEST
        return int(file.read_text()) if file.exists() else 0

    def prune(self, keep: int, best: int, staging: Path) -> None:
        for step in self.steps()[:-keep]:
            if step != best:
                # Renamed first, so that a kill cannot leave half a checkpoint in sight.
                taken = files.move(self.path(step), staging / f"old-{step}")
                shutil.rmtree(taken, ignore_errors=True)

    def refuse_newer(self) -> None:
        for step in self.steps():
            with suppress(OSError, msgspec.DecodeError, ValueError):
                self._manifest(step)

    def _manifest(self, step: int) -> Manifest:
        folder = self.path(step)
        files.refresh(folder)  # a step is written anew after its checkpoint was found damaged
        text, again = (folder / _MANIFEST).read_bytes(), folder / _FORMAT_AGAIN
        found = msgspec.json.decode(text, type=Stored).format
        if again.exists() and int(again.read_text()) != found:
            raise ValueError("one of the two is damaged")
        refuse_newer(folder, found, FORMAT)
        return msgspec.json.decode(text, type=Manifest)

    def damage(self, step: int) -> str | None:
        folder = self.path(step)
        # Any other OSError may be the file server's and pass, so it must not cost the checkpoint.
        with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError, ValueError):
            manifest = self._manifest(step)
            for name, expected in manifest.sha256.items():
                if sha256(folder / name) != expected:
                    return f"{name} does not match its checksum"
            if manifest.step == step:
                return None
        return "a file is missing, or its manifest is damaged"


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
