"""One run's folder: the path of each file in it, and the rules for who may write them.

No lock is used, since locks are unreliable on shared file systems. A submission or an attempt is
claimed by renaming a filled folder to its number, which only one process can do. Each attempt
begins by fencing the one before, whose processes may still be alive on a node that was cut off.
"""

import errno
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hpcseq.config import frozen, run_references
from hpcseq.config.request import Request
from hpcseq.config.schema import Config
from hpcseq.errors import UsageError
from hpcseq.runs import files, names
from hpcseq.runs.checkpoints import Checkpoints
from hpcseq.runs.records import (
    FORMAT,
    Attempt,
    Identity,
    Pace,
    Parent,
    ResourceUse,
    State,
    Stored,
    Submission,
    refuse_newer,
)
from hpcseq.runs.warnings import Warnings

OWN_NAMES = ("attempts", "checkpoints", "frozen.yaml", "metrics.jsonl", "run.json", "submissions")
_CONFIG_BEFORE = "frozen-before.yaml"  # the config that `withdraw` restores
_RESERVE_BYTES = 1 << 18
_WHILE_DEBUGGING: dict[str, Any] = {"enabled": False, "hang_after": "365d", "standby": False}


class Superseded(Exception):
    """This job may no longer write to its run: a later attempt took it over, or it is gone."""


class Claim(NamedTuple):
    """Identifies the submission that a job or a local queue was started for.

    The run's id is not enough. After `--fresh` or a deletion, a new run has the same id and the
    same submission numbers, but never the same batch.
    """

    submission: int  # its number
    batch: str  # the name of the job's batch
    job_id: str | None = None  # Slurm's id of the job, if it has one

    def matches(self, recorded: Submission) -> bool:
        """Return whether the submission that is on disk now is the one that was claimed."""
        # A job that submits a successor moves the submission to that one's batch.
        return self.batch == recorded.batch or self.job_id in recorded.earlier_jobs


@dataclass(frozen=True)
class RunFolder:
    """The folder `ROOT/ID` of one run. It need not exist yet."""

    dir: Path
    held_by: Claim | None = field(default=None, compare=False)  # set only in the run's own job

    @classmethod
    def of(cls, request: Request) -> "RunFolder":
        """Return the folder that a request's run has, or would have."""
        return cls(Path(request.config.root, request.id))

    @property
    def id(self) -> str:
        return self.dir.name

    @property
    def exists(self) -> bool:
        """Whether the folder holds a run."""
        files.refresh(self.dir)  # `--fresh` gives the name to another folder
        return files.exists(self.identity_file)

    @property
    def is_foreign(self) -> bool:
        """Whether a file or folder that is not a run has this path."""
        return not self.exists and os.path.lexists(self.dir)

    @property
    def config_file(self) -> Path:
        return self.dir / "frozen.yaml"  # not config.yaml, which programs write

    @property
    def metrics_file(self) -> Path:
        return self.dir / "metrics.jsonl"

    @property
    def foreign_metrics_mark(self) -> Path:
        """Exists once the program has written the metrics file, which no keeper may then change."""
        return self.dir / ".metrics-by-program"

    @property
    def tag_owners_file(self) -> Path:
        """Says for each TensorBoard tag which of the program's folders had it first."""
        return self.dir / ".tensorboard-tags.json"

    @property
    def hyperparameters_file(self) -> Path:
        """What the program made its optimisers and schedulers with, for a fork to compare."""
        return self.dir / ".hyperparameters.json"

    @property
    def identity_file(self) -> Path:
        return self.dir / "run.json"

    @property
    def tracker_state_file(self) -> Path:
        """Where the process that opened the tracker's run notes how to open it again."""
        return self.dir / ".tracker" / "state.json"

    @property
    def tracker_journal_file(self) -> Path:
        """Every row that was logged to the tracker."""
        return self.dir / ".tracker" / "journal.jsonl"

    @property
    def weights_file(self) -> Path:
        """The final weights. Only the built-in trainer writes them."""
        return self.dir / names.WEIGHTS

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.dir / "checkpoints")

    @property
    def warnings(self) -> Warnings:
        return Warnings(self.dir / ".warnings")

    def free_mb(self) -> int:
        """Return the free space of the file system that holds the run."""
        return shutil.disk_usage(self.dir).free >> 20

    @cached_property
    def identity(self) -> Identity:
        """The contents of `run.json`. Raises UsageError if it is unreadable or too new."""
        file = self.identity_file
        refuse_newer(self.dir, files.read(file, Stored).format, FORMAT)
        return files.read(file, Identity)

    def config(self) -> Config:
        """Read the run's frozen config. A job of `run --debug` gets it without restarts."""
        self.check_format()
        files.refresh(self.config_file)
        config = frozen.load(self.config_file)
        if self.debug_rank is not None:  # not frozen, since a later `resume` must not inherit it
            config.restart = replace(config.restart, **_WHILE_DEBUGGING)
        return config

    def filled(self, text: str) -> str:
        """Return the text with this run's values for `${hpcseq.dir}` and the like."""
        return run_references.filled(text, self.dir, self.identity.name)

    def check_format(self) -> None:
        """Raise UsageError if a newer release stored the run in a format unknown here."""
        if "identity" not in vars(self) and self.exists:  # a cached identity was checked already
            _ = self.identity

    # Submissions

    def submission(self) -> Submission | None:
        """Return the latest submission, or None if there is none."""
        return next(self.submissions(), None)

    def submissions(self) -> Iterator[Submission]:
        """Yield every submission, the latest first."""
        self.check_format()
        for number in reversed(files.numbered(self.dir / "submissions")):
            yield files.read(self._submission_file(number), Submission)

    @cached_property
    def debug_rank(self) -> int | None:
        """In a job of `run --debug`, the rank that gets the terminal. Otherwise None."""
        submission = self.submission() if self.held_by else None
        return submission.debug_rank if submission else None

    def is_lost(self) -> bool:
        """Return whether the run that this job was started for was deleted, moved or replaced."""
        if not self.held_by:
            return False
        files.refresh(self.dir)  # NFS would follow the old folder to its new name
        file = self._submission_file(self.held_by.submission)
        try:
            return not self.held_by.matches(files.load(file, Submission))
        except (FileNotFoundError, NotADirectoryError):
            return True

    def check_claim(self) -> None:
        """Raise Superseded if the run is lost. A job calls this before it changes a record."""
        if self.is_lost():
            raise Superseded(f"the run that this job was started for is gone from {self.dir}")

    def claim(
        self, request: Request, submission: Submission, provenance: Mapping[str, Path]
    ) -> bool:
        """Record a submission and its config, and create the run if it is new.

        `provenance` has further files to keep with the submission, such as `packages.txt`. Returns
        False, having changed nothing, if another submitter was first.
        """
        config = frozen.dump(request.config).encode()
        record: dict[str, bytes | Path] = {
            "submission.json": files.as_json(submission),
            **provenance,
        }
        if self.exists:
            if files.exists(self.config_file):
                record[_CONFIG_BEFORE] = self.config_file
            is_ours = files.create_folder(self._submission_dir(submission.number), record)
            if is_ours:
                files.write(self.config_file, config)
            return is_ours
        identity = Identity(
            format=FORMAT,
            name=request.config.name,
            command=request.command,
            cwd=request.cwd,
            keys=request.shown_keys or request.keys,
            created=time.time(),
            parent=Parent(*request.parent) if request.parent else None,
            typed_command=request.typed_command,
            references=dict(request.references),
        )
        contents = {f"submissions/{submission.number}/{name}": record[name] for name in record}
        contents |= {**request.files, "run.json": files.as_json(identity)}
        return files.create_folder(self.dir, contents | {self.config_file.name: config})

    def save_submission(self, submission: Submission) -> None:
        """Rewrite a submission's record."""
        self.check_claim()
        files.write(self._submission_file(submission.number), files.as_json(submission))

    def save_packages(self, submission: int, attempt: int, listed: bytes) -> None:
        """Replace a submission's `packages.txt`, and not those that it is hard-linked with."""
        file = self._submission_dir(submission) / "packages.txt"
        if not files.exists(file) or files.read_bytes(file) != listed:
            files.write(file, listed, via=self.staging_dir(attempt))

    def packages(self, submission: int) -> bytes | None:
        """Return a submission's `packages.txt`, or None if it has none."""
        file = self._submission_dir(submission) / "packages.txt"
        return files.read_bytes(file) if files.exists(file) else None

    def git_diff(self, submission: int) -> bytes | None:
        """Return the uncommitted changes in a submission's code, or None if it has no commit."""
        file = self._submission_dir(submission) / "git.diff"
        return files.read_bytes(file) if files.exists(file) else None

    def withdraw(self, submission: Submission) -> None:
        """Undo a `claim` that led to no job. A run that it created is removed."""
        is_new = submission.number == 1 and not self.attempt_numbers()
        folder = self._submission_dir(submission.number)
        with suppress(FileNotFoundError):
            (folder / _CONFIG_BEFORE).replace(self.config_file)
        files.remove_folder(self.dir if is_new else folder)

    def sibling(self, run_id: str) -> "RunFolder":
        """Return another run in the same root."""
        return RunFolder(self.dir.with_name(run_id))

    def request_cancel(self, submission: int) -> None:
        """Mark a submission as cancelled, for the jobs and queues that no signal reaches."""
        (self._submission_dir(submission) / "cancel").touch()

    def cancel_requested(self, submission: int) -> bool:
        return files.exists(self._submission_dir(submission) / "cancel")

    def rendezvous_file(self, submission: int, allocation: str) -> Path:
        """Return the file in which keeper 0 tells the other keepers how to reach it."""
        return self._submission_dir(submission) / f"rendezvous-{allocation}.json"

    def terminal_file(self, submission: int) -> Path:
        """Return the file in which a keeper tells `run --debug` how to reach its rank."""
        return self._submission_dir(submission) / "terminal.json"

    def _submission_file(self, number: int) -> Path:
        return self._submission_dir(number) / "submission.json"

    def _submission_dir(self, number: int) -> Path:
        return self.dir / "submissions" / str(number)

    # Attempts

    def attempt_numbers(self) -> list[int]:
        return files.numbered(self.dir / "attempts")

    def attempt(self, number: int) -> Attempt:
        return files.read(self._record_file(number), Attempt)

    def attempts(self) -> list[Attempt]:
        return [self.attempt(number) for number in self.attempt_numbers()]

    def last_attempt(self) -> Attempt | None:
        numbers = self.attempt_numbers()
        return self.attempt(numbers[-1]) if numbers else None

    def last_attempt_of(self, submission: int) -> Attempt | None:
        """Return a submission's last attempt, also if the run was resumed since."""
        attempts = map(self.attempt, reversed(self.attempt_numbers()))
        last = next((each for each in attempts if each.submission <= submission), None)
        return last if last and last.submission == submission else None

    def is_resumed_by(self, attempt: int) -> bool:
        """Return whether an attempt's command gets `restart.args`."""
        if attempt == 1:
            return False
        failure = self.attempt(attempt - 1).failure
        return not (failure and failure.code == "nothing_to_resume")

    def final_state(self, submission: int) -> State | None:
        """Return the state in which a submission ended, if its last attempt has recorded one."""
        last = self.last_attempt_of(submission)
        return last.final_state if last else None

    @property
    def is_complete(self) -> bool:
        """Whether the latest submission has completed."""
        submission = self.submission()
        return submission is not None and self.final_state(submission.number) == "completed"

    def has_checkpoint(self, attempt: int) -> bool:
        """Return whether there is a checkpoint, or this attempt resumes from one in memory."""
        return bool(self.checkpoints.last_step() or self.attempt(attempt).from_step)

    def begin_attempt(
        self, number: int, submission: int, allocation: str, step_in_memory: int = 0
    ) -> Attempt:
        """Fence the previous attempt, and create this one's folder and record.

        `step_in_memory` is that of a checkpoint which keepers hold, and have yet to write.

        Raises Superseded if another job has begun it. The call is idempotent, so it may be repeated
        after an OSError.
        """
        self.check_claim()
        if number > 1:  # earlier ones were fenced by their own successors
            self.fence(number - 1)
        from_step = max(self.checkpoints.last_step(), step_in_memory)
        attempt = Attempt(number, submission, allocation, time.time(), from_step)
        folders = [self.staging_dir(number), self._drafts_dir(number)]
        if step_in_memory:
            folders.append(self.write_behind_dir(number, step_in_memory))
        try:
            # Create now every folder that closing the attempt needs, in case inodes run out.
            with files.new_folder(self._attempt_dir(number)) as draft:
                files.write(draft / self._record_file(number).name, files.as_json(attempt))
                for folder in folders:
                    (draft / folder.relative_to(self._attempt_dir(number))).mkdir()
        except FileExistsError:
            # It may be this job's own: on NFS a rename can report failure after succeeding.
            if (attempt := self.attempt(number)).allocation != allocation:
                raise Superseded(f"another job started attempt {number} of {self.id}") from None
        with suppress(OSError):
            self.warnings.dir.mkdir(exist_ok=True)  # while there is room for a folder
        # This space is freed when the attempt closes, so that even a full disk can take its record.
        with suppress(OSError):
            (self.staging_dir(number) / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))
        return attempt

    def save_attempt(self, attempt: Attempt) -> None:
        """Rewrite an attempt's record from its own job. Raises Superseded once it is fenced."""
        self.check_claim()
        drafts = self._drafts_dir(attempt.number)
        try:
            drafts.mkdir(exist_ok=True)
            files.write(self._record_file(attempt.number), files.as_json(attempt), via=drafts)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                raise Superseded(f"{self.id} is now another job's, or is gone") from None
            raise

    def save_fenced_attempt(self, attempt: Attempt) -> None:
        """Rewrite an attempt's record from the job that has fenced it."""
        self.check_claim()
        files.write(self._record_file(attempt.number), files.as_json(attempt))

    def fence(self, attempt: int) -> None:
        """Stop an attempt's ranks and its keeper 0 from ever changing the run again.

        They may still be alive, on a node that was cut off. So this removes the two folders through
        which they rename everything, and puts a file in the place of the drafts folder.
        """
        drafts = self._drafts_dir(attempt)
        while not self.is_fenced(attempt):
            self.revoke_staging(attempt)
            files.revoke_folder(drafts)
            with suppress(FileExistsError):  # its keeper has just made the folder again
                drafts.touch(exist_ok=False)

    def is_fenced(self, attempt: int) -> bool:
        drafts = self._drafts_dir(attempt)
        return files.exists(drafts) and drafts.is_file()

    def pace(self, attempt: int) -> Pace | None:
        """Return an attempt's pace, or None if its program has reported none."""
        with suppress(UsageError):
            return files.read(self._attempt_dir(attempt) / "pace.json", Pace)
        return None

    def save_pace(self, attempt: int, pace: Pace) -> None:
        files.write_best_effort(self._attempt_dir(attempt) / "pace.json", files.as_json(pace))

    def resource_use(self, attempt: int) -> ResourceUse | None:
        """Return what an attempt has used, or None if that was not recorded."""
        with suppress(UsageError):
            return files.read(self._attempt_dir(attempt) / "usage.json", ResourceUse)
        return None

    def save_resource_use(self, attempt: int, use: ResourceUse) -> None:
        files.write_best_effort(self._attempt_dir(attempt) / "usage.json", files.as_json(use))

    def log_file(self, attempt: int, rank: int) -> Path:
        return self._attempt_dir(attempt) / f"rank-{rank}.log"

    def tracker_log_file(self, attempt: int) -> Path:
        """Return the output of the process that forwards metrics and the status to the tracker."""
        return self._attempt_dir(attempt) / "tracker.log"

    def events_file(self, attempt: int) -> Path:
        """Return the log of what the attempt's coordinator saw and decided."""
        return self._attempt_dir(attempt) / "events.jsonl"

    def error_file(self, attempt: int, rank: int) -> Path:
        """Return the file to which torch's `@record` writes a rank's exception."""
        return self._attempt_dir(attempt) / f"rank-{rank}.error.json"

    def kept_dir(self, attempt: int) -> Path:
        """Return the folder for copies of the checkpoints that an attempt's program wrote."""
        return self._attempt_dir(attempt) / "kept"

    def last_written(self, attempt: int) -> float:
        """Return when an attempt last wrote a file. It stands in for an unrecorded end."""
        times = []
        for path in self._attempt_dir(attempt).glob("[!.]*"):
            if path == self.events_file(attempt):  # it may grow long after the ranks have gone
                continue
            with suppress(FileNotFoundError):  # `staging` may be going
                times.append(path.stat().st_mtime)
        return max(times)

    def staging_dir(self, attempt: int) -> Path:
        """Return the folder through which an attempt renames all that it adds or removes.

        Once the folder is gone those renames fail. That fences the attempt without a lock, and
        without an answer from its nodes.
        """
        return self._attempt_dir(attempt) / "staging"

    def write_behind_dir(self, attempt: int, step: int) -> Path:
        """Return the folder through which a keeper commits a step that it holds in memory.

        It outlasts the attempt's staging folder, since only the attempt's decision tells whether
        the step must be written at once. It goes when the attempt is fenced.
        """
        return self._drafts_dir(attempt) / f"write-behind-{step}"

    def may_write_behind(self, attempt: int, step: int) -> bool:
        """Return whether that folder exists. Raises OSError if the file server cannot say."""
        folder = self.write_behind_dir(attempt, step)
        files.refresh(folder)
        with suppress(FileNotFoundError, NotADirectoryError):
            return bool(folder.stat())
        return False

    def mark_in_memory(self, attempt: int, step: int) -> None:
        """Record that keepers hold this step, so that its loss is known even if all of them die."""
        files.write(self._in_memory_file, str(step).encode(), via=self._drafts_dir(attempt))

    def step_in_memory(self) -> int:
        """Return the step that is so marked, or 0."""
        with suppress(FileNotFoundError, ValueError):
            return int(files.read_bytes(self._in_memory_file))
        return 0

    def unmark_in_memory(self, attempt: int) -> None:
        """Remove the mark. Raises OSError if the attempt is fenced."""
        with suppress(FileNotFoundError):
            files.move(self._in_memory_file, self._drafts_dir(attempt) / "in-memory")

    @property
    def _in_memory_file(self) -> Path:
        return self.dir / "attempts" / ".in-memory"

    @property
    def standalone_staging_dir(self) -> Path:
        """The staging folder of a program that runs without a keeper."""
        return self.dir / ".staging"

    def revoke_staging(self, attempt: int) -> None:
        """Remove an attempt's staging folder, so that its ranks can publish nothing more."""
        self.check_claim()
        files.revoke_folder(self.staging_dir(attempt))

    def _record_file(self, attempt: int) -> Path:
        return self._attempt_dir(attempt) / "attempt.json"

    def _drafts_dir(self, attempt: int) -> Path:
        """Return the folder through which an attempt's record is renamed, until it is fenced."""
        return self._attempt_dir(attempt) / ".drafts"

    def _attempt_dir(self, number: int) -> Path:
        return self.dir / "attempts" / str(number)
