"""Submitting from Python. The commands go the same way."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpcseq.backends.local import machine, slots
from hpcseq.config import sweep
from hpcseq.config.compose import Composer
from hpcseq.config.request import Request
from hpcseq.config.schema import Config
from hpcseq.console import notice
from hpcseq.errors import UsageError
from hpcseq.launch import chains, control
from hpcseq.launch import submit as launching
from hpcseq.monitor.status import Observer
from hpcseq.runs import metrics
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import State


class Run:
    """A submitted run. It goes on whatever becomes of this object or this process."""

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(Path(dir).resolve())
        self._observer = Observer()
        self.id, self.name = self._folder.id, self._folder.identity.name
        self.dir = self._folder.dir

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r})"

    @property
    def state(self) -> State:
        return self._observer.look([self._folder])[0].state

    @property
    def metrics(self) -> dict[str, Any]:
        """The latest value of each."""
        return metrics.latest(self._folder.metrics_file).values

    def wait(self, timeout_s: float | None = None) -> State:
        """Wait for the run's end and return its state, or raise TimeoutError."""
        [status] = control.wait([self._folder], timeout_s=timeout_s)
        self._observer = Observer()  # what it last heard of the job is out of date
        return status.state

    def cancel(self) -> None:
        """Ask the run to save and stop. `wait` tells when it has."""
        control.cancel([self._folder])


def submit(
    *overrides: str,
    command: Sequence[str | os.PathLike[str]] = (),
    config_dir: str | os.PathLike[str] | None = None,
    fresh: bool = False,
) -> list[Run]:
    """Do as `hpcseq run -m --detach OVERRIDE... -- COMMAND...`, and return a run for each point."""
    if isinstance(command, str) or not all(isinstance(line, str) for line in overrides):
        raise UsageError('write it as submit("seed=1", "name=a", command=["python", "train.py"])')
    composer = Composer(Path(config_dir) if config_dir else None)
    words = [str(word) for word in command]
    requests = chains.with_parent_ids(sweep.requests(overrides, words, composer, multirun=True))
    prepare(requests)
    launching.submit(requests, fresh=fresh)
    return [Run(RunFolder.of(request).dir) for request in requests]


def prepare(requests: Sequence[Request]) -> None:
    """Check everything that can be checked from here."""
    launching.check(requests)
    if any(request.config.cluster.is_local for request in requests):
        slots.lock_folder()  # the queue could only complain to its log
    for config in corpora(requests):
        # Not at the top: a sweep of the user's own program should not wait for NumPy.
        from hpcseq.seq import corpus
        from hpcseq.seq.cache import Cache

        corpus.prepare(config.data, Cache.under(config.root))
    notify_of_cuts(requests)


def corpora(requests: Sequence[Request]) -> list[Config]:
    """One config for each corpus that the built-in trainer is to read."""
    configs = (request.config for request in requests if not request.command)
    return list({(config.root, repr(config.data)): config for config in configs}.values())


def notify_of_cuts(requests: Sequence[Request]) -> None:
    notices = set()
    for request in requests:
        if request.config.cluster.is_local:
            asked = request.config.resources
            fitted = machine.fit(asked)
            sizes = [
                f"ranks={size.nodes * size.node_ranks}, GPUs={size.nodes * size.gpus_per_node}, "
                f"cores a rank={size.cpus_per_proc or fitted.cpus_per_proc}"
                for size in (asked, fitted)
            ]
            if sizes[0] != sizes[1]:
                notices.add(f"cut to fit this machine: from {sizes[0]} to {sizes[1]}")
    for text in sorted(notices):
        notice(text)
