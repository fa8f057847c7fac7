"""One run's folder."""

import errno
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hpcseq.config import frozen
from hpcseq.config.request import Request
from hpcseq.config.schema import Config
from hpcseq.errors import UsageError
from hpcseq.runs import files, names
from hpcseq.runs.checkpoints import Checkpoints
from hpcseq.runs.records import (
    FINAL_STATES,
    FORMAT,
    Attempt,
    Identity,
    Pace,
    State,
    Stored,
    Submission,
    refuse_newer,
)
from hpcseq.runs.warnings import Warnings

OWN_NAMES = ("attempts", "checkpoints", "frozen.yaml", "metrics.jsonl", "run.json", "submissions")
_CONFIG_BEFORE = "frozen-before.yaml"
_RESERVE_BYTES = 1 << 18


class Superseded(Exception):
    """The run is no longer this job's: a later attempt has taken it over, or it is gone."""


class Claim(NamedTuple):
    """The submission that a job or a local queue was started for.

    After `--fresh` or a deletion, a new run has the same id and numbers, but never the same batch.
    """

    submission: int
    batch: str
    job_id: str | None = None

    def matches(self, recorded: Submission) -> bool:
        # A job that submits a successor moves the submission to that one's batch.
        return self.batch == recorded.batch or self.job_id in recorded.earlier_jobs


@dataclass(frozen=True)
class RunFolder:
    dir: Path
    held_by: Claim | None = field(default=None, compare=False)  # set in the run's own job

    @classmethod
    def of(cls, request: Request) -> "RunFolder":
        return cls(Path(request.config.root, request.id))

    @property
    def id(self) -> str:
        return self.dir.name

    @property
    def exists(self) -> bool:
        files.refresh(self.dir)  # `--fresh` gives the name to another folder
        return files.exists(self.dir / "run.json")

    @property
    def is_foreign(self) -> bool:
        """Whether something else has taken its place."""
        return not self.exists and os.path.lexists(self.dir)

    @property
    def config_file(self) -> Path:
        return self.dir / "frozen.yaml"  # not config.yaml, which programs write

    @property
    def metrics_file(self) -> Path:
        return self.dir / "metrics.jsonl"

    @property
    def weights_file(self) -> Path:
        """From the built-in trainer."""
        return self.dir / names.WEIGHTS

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.dir / "checkpoints")

    @property
    def warnings(self) -> Warnings:
        return Warnings(self.dir / ".warnings")

    def free_mb(self) -> int:
        return shutil.disk_usage(self.dir).free >> 20

    @cached_property
    def identity(self) -> Identity:
        file = self.dir / "run.json"
        refuse_newer(self.dir, files.read(file, Stored).format, FORMAT)
        return files.read(file, Identity)

    def config(self) -> Config:
        self.check_format()
        files.refresh(self.config_file)
        return frozen.load(self.config_file)

    def check_format(self) -> None:
        """Refuse a run that a newer release stored, before any more of it is read."""
        if "identity" not in vars(self) and self.exists:
            _ = self.identity

    # Submissions

    def submission(self) -> Submission | None:
        """The latest one."""
        return next(self.submissions(), None)

    def submissions(self) -> Iterator[Submission]:
        """The latest first."""
        self.check_format()
        for number in reversed(files.numbered(self.dir / "submissions")):
            yield files.read(self._submission_file(number), Submission)

    def is_lost(self) -> bool:
        """Whether the run that this job was started for has been deleted, moved or replaced."""
        if not self.held_by:
            return False
        files.refresh(self.dir)  # NFS would follow the old folder to its new name
        file = self._submission_file(self.held_by.submission)
        try:
            return not self.held_by.matches(files.decode(files.read_bytes(file), file, Submission))
        except (FileNotFoundError, NotADirectoryError):
            return True

    def check_claim(self) -> None:
        """Raise Superseded if the run is lost. A job calls this before it changes a record."""
        if self.is_lost():
            raise Superseded(f"the run that this job was started for is gone from {self.dir}")

    def claim(
        self, request: Request, submission: Submission, provenance: Mapping[str, Path]
    ) -> bool:
        """Record a submission, and with the first the run, unless another submitter was first."""
        config = frozen.dump(request.config).encode()
        record: dict[str, bytes | Path] = {
            "submission.json": files.as_json(submission),
            **provenance,
        }
        if self.exists:
            record |= {_CONFIG_BEFORE: self.config_file} if files.exists(self.config_file) else {}
            is_ours = files.create_folder(self._submission_dir(submission.number), record)
            if is_ours:
                files.write(self.config_file, config)
            return is_ours
        what = (request.config.name, request.command, request.cwd, request.keys)
        contents = {f"submissions/{submission.number}/{name}": record[name] for name in record}
        contents["run.json"] = files.as_json(Identity(FORMAT, *what, time.time()))
        return files.create_folder(self.dir, contents | {self.config_file.name: config})

    def save_submission(self, submission: Submission) -> None:
        self.check_claim()
        files.write(self._submission_file(submission.number), files.as_json(submission))

    def withdraw(self, submission: Submission) -> None:
        """Undo a claim that led to no job."""
        is_new = submission.number == 1 and not self.attempt_numbers()
        folder = self._submission_dir(submission.number)
        with suppress(FileNotFoundError):
            (folder / _CONFIG_BEFORE).replace(self.config_file)
        files.remove_folder(self.dir if is_new else folder)

    def sibling(self, run_id: str) -> "RunFolder":
        return RunFolder(self.dir.with_name(run_id))

    def request_cancel(self, submission: int) -> None:
        (self._submission_dir(submission) / "cancel").touch()

    def cancel_requested(self, submission: int) -> bool:
        return files.exists(self._submission_dir(submission) / "cancel")

    def rendezvous_file(self, submission: int, allocation: str) -> Path:
        return self._submission_dir(submission) / f"rendezvous-{allocation}.json"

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

    def final_state(self, submission: int) -> State | None:
        """How the submission ended, if an attempt has recorded that."""
        last = self.last_attempt()
        if last and last.submission == submission and last.decision:
            return FINAL_STATES.get(last.decision.action)
        return None

    @property
    def is_complete(self) -> bool:
        submission = self.submission()
        return submission is not None and self.final_state(submission.number) == "completed"

    def begin_attempt(self, number: int, submission: int, allocation: str) -> Attempt:
        """Open an attempt, and fence the one before. After an OSError it may be called again."""
        self.check_claim()
        if number > 1:  # each has fenced the one before
            self.fence(number - 1)
        attempt = Attempt(number, submission, allocation, time.time(), self.checkpoints.last_step())
        try:
            # With all the folders that closing it needs, should inodes run out.
            with files.new_folder(self._attempt_dir(number)) as draft:
                files.write(draft / self._record_file(number).name, files.as_json(attempt))
                for folder in (self.staging_dir(number), self._drafts_dir(number)):
                    (draft / folder.name).mkdir()
        except FileExistsError:
            # It may be this job's own: on NFS a rename can report failure after succeeding.
            if (attempt := self.attempt(number)).allocation != allocation:
                raise Superseded(f"another job started attempt {number} of {self.id}") from None
        with suppress(OSError):
            self.warnings.dir.mkdir(exist_ok=True)  # while there is room for a folder
        with suppress(OSError):  # freed when the attempt closes, so a full disk can take its record
            (self.staging_dir(number) / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))
        return attempt

    def save_attempt(self, attempt: Attempt) -> None:
        """Rewrite the record, for the attempt's own job. Raises Superseded once it is fenced."""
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
        """Rewrite the record, for the job that has fenced the attempt."""
        self.check_claim()
        files.write(self._record_file(attempt.number), files.as_json(attempt))

    def fence(self, attempt: int) -> None:
        """Shut out the attempt's ranks and its keeper 0, which may live on, on a cut-off node."""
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
        """None for an attempt that took no step, or whose program does not say."""
        with suppress(UsageError):
            return files.read(self._attempt_dir(attempt) / "pace.json", Pace)
        return None

    def save_pace(self, attempt: int, pace: Pace) -> None:
        files.write_best_effort(self._attempt_dir(attempt) / "pace.json", files.as_json(pace))

    def log_file(self, attempt: int, rank: int) -> Path:
        return self._attempt_dir(attempt) / f"rank-{rank}.log"

    def events_file(self, attempt: int) -> Path:
        """Return the log of what the attempt's coordinator saw and decided."""
        return self._attempt_dir(attempt) / "events.jsonl"

    def error_file(self, attempt: int, rank: int) -> Path:
        """For torch's `@record`."""
        return self._attempt_dir(attempt) / f"rank-{rank}.error.json"

    def kept_dir(self, attempt: int) -> Path:
        """Copies of the program's own checkpoint files, as they were when the attempt ended."""
        return self._attempt_dir(attempt) / "kept"

    def last_written(self, attempt: int) -> float:
        """When the attempt last left a trace."""
        times = []
        for path in self._attempt_dir(attempt).glob("[!.]*"):
            if path == self.events_file(attempt):  # it may grow long after the ranks have gone
                continue
            with suppress(FileNotFoundError):  # `staging` may be going
                times.append(path.stat().st_mtime)
        return max(times)

    def staging_dir(self, attempt: int) -> Path:
        """Everything that an attempt puts into the run, or takes out, is renamed through here.

        Once the folder is gone those renames fail, which needs no lock and no word from the node.
        """
        return self._attempt_dir(attempt) / "staging"

    @property
    def standalone_staging_dir(self) -> Path:
        """For a program that runs without a keeper."""
        return self.dir / ".staging"

    def revoke_staging(self, attempt: int) -> None:
        self.check_claim()
        files.revoke_folder(self.staging_dir(attempt))

    def _record_file(self, attempt: int) -> Path:
        return self._attempt_dir(attempt) / "attempt.json"

    def _drafts_dir(self, attempt: int) -> Path:
        """The attempt's record is renamed through here, until a fence puts a file in its place."""
        return self._attempt_dir(attempt) / ".drafts"

    def _attempt_dir(self, number: int) -> Path:
        return self.dir / "attempts" / str(number)
