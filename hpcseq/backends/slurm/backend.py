"""Slurm as submitters and observers see it."""

import signal
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from hpcseq.backends import orphans
from hpcseq.backends.protocol import (
    BackendError,
    Dependencies,
    Destination,
    Job,
    Phase,
    Submitted,
)
from hpcseq.backends.slurm import commands, end_reason, exclusions, jobs, sbatch
from hpcseq.backends.slurm.commands import QueueEntry, SlurmError
from hpcseq.backends.slurm.packed.records import PackedFolder
from hpcseq.config.schema import Config
from hpcseq.errors import UsageError
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Attempt, Failure, Handover
from hpcseq.runs.root import Root

_ORPHAN_POLL_S = 1
_PHASES: dict[str, Phase] = {"PENDING": "pending", "COMPLETING": "ending"}


class SlurmBackend:
    """The `Backend` that submits each batch as one job, or as one job array."""

    kind = "slurm"
    name = "Slurm"
    runs_in_foreground = False
    reads_run_folders = False
    has_queue = False
    cache_s = 10

    def is_here(self) -> bool:
        return commands.is_here()

    def hook_environment(self) -> dict[str, str]:
        return commands.outside_environment()

    def batch_key(self, config: Config) -> object:
        return sbatch.options(config), config.cluster.setup, config.resources.spare_nodes

    def check(self, configs: Sequence[Config]) -> None:
        sbatch.check(sbatch.options(configs[0]))

    def describe_cut(self, config: Config) -> str | None:
        return None

    def script(self, config: Config, batch: JobBatch, size: int) -> str | None:
        return jobs.script(config, sbatch.options(config), batch, size)

    def max_batch_size(self) -> int:
        return commands.max_array_size()

    def destination(self) -> Destination:
        return Destination(local=False, cluster=commands.cluster(commands.config()))

    def submit(self, config: Config, batch: JobBatch, size: int, after: Dependencies) -> Handover:
        return jobs.submit(config, first_options(config, batch, after), batch, size)

    def refusal(self, error: BackendError, config: Config) -> UsageError:
        assert isinstance(error, SlurmError)
        return sbatch.refusal(error, sbatch.options(config))

    def end_orphans(self, root: Root, runs: Collection[RunFolder], is_chosen: bool) -> None:
        if is_chosen or commands.is_configured():
            # If Slurm does not answer, the job's own keeper 0 finds its folder gone.
            with suppress(SlurmError):
                find = partial(_orphaned_jobs, root, runs)
                orphans.end(find, _cancel_whole_jobs, "job", _ORPHAN_POLL_S)

    def look_up(self, runs: Sequence[Submitted]) -> dict[RunFolder, Job]:
        by_run = {each.run: each.job_id for each in runs if each.job_id}
        listed = commands.jobs(set(by_run.values()))
        found, unlisted = {}, []
        for each in runs:
            entry = listed.get(by_run[each.run])
            # Job ids wrap around, so one may be a stranger's by now.
            if entry and each.submission.batch in entry.script:
                found[each.run] = as_job(entry)
            else:
                unlisted.append(each)
        if not unlisted:
            return found
        site = commands.config()
        here, forgotten = commands.cluster(site), {}
        for each in unlisted:
            if each.submission.cluster in (None, here):
                forgotten[each.run] = by_run[each.run]
            else:
                found[each.run] = Job("elsewhere")
        has_accounts = commands.keeps_accounts(site)
        states = commands.recorded_states(forgotten.values()) if has_accounts else {}
        for run, job_id in forgotten.items():
            found[run] = Job("ended", states.get(job_id, ""))
        return found

    def find_batches(self, names: Collection[str]) -> dict[str, Handover]:
        ids = commands.jobs_by_folder()
        return {name: Handover.to_job_of(ids[name]) for name in names if name in ids}

    def end_reason(self, submitted: Submitted, job: Job, attempt: Attempt | None) -> Failure:
        assert submitted.job_id
        return end_reason.of_job(submitted, submitted.job_id, job.state, attempt)

    def cancel(self, runs: Sequence[Submitted]) -> None:
        for each in runs:
            if not each.job_id:  # it is being submitted, and its job sees the mark as it starts
                each.mark_cancelled()
        # Marks come after `scancel`, so that a cancel that fails has no later effect.
        commands.cancel([each.job_id for each in runs if each.job_id])
        for each in runs:
            if each.job_id:
                with suppress(UsageError):  # the job is cancelled all the same
                    each.mark_cancelled()

    def signal_process(
        self, job_id: str | None, host: str, pid: int, signum: signal.Signals
    ) -> bool:
        return commands.signal_process(job_id, host, pid, signum)


def first_options(config: Config, batch: JobBatch, after: Dependencies) -> sbatch.Options:
    """Return the options of a batch's first allocations, which wait for others and avoid nodes."""
    bad_nodes = Root.of(config).bad_nodes.hosts()
    options, _ = exclusions.added(sbatch.options(config), bad_nodes)
    if bad_nodes:
        batch.node_log.save_avoided(bad_nodes)
    conditions = [f"afterok:{job_id}" for job_id in after.succeeded]
    conditions += [f"afterany:{job_id}" for job_id in after.ended]
    if conditions:
        if own := options.get("dependency"):
            conditions.insert(0, own)
        # Without the second option, a failed run's child stays pending for ever.
        options |= {"dependency": ",".join(conditions), "kill-on-invalid-dep": "yes"}
    return options


def as_job(entry: QueueEntry) -> Job:
    if entry.has_ended:
        return Job("ended", entry.state)
    is_pending = entry.state == "PENDING"
    return Job(
        _PHASES.get(entry.state, "started"),
        entry.state,
        restarts=entry.restarts,
        reason=entry.reason if is_pending and entry.reason != "None" else "",
        expected_start=entry.start if is_pending else None,
        time_left_s=entry.time_to_limit_s,
    )


def _orphaned_jobs(root: Root, runs: Collection[RunFolder]) -> list[str]:
    """Return the ids of the jobs of those of the runs that have no folder.

    A run in a packed job is given as `JOB_ID/RUN_ID`.
    """
    holders = cache(_holders)
    members = cache(lambda batch: batch.members() if batch.exists else None)
    claimed = cache(partial(_claimed_batches, root))
    found = []
    for job_id, job in commands.own_jobs().items():
        batch = root.batch_of(Path(job.script))
        if job.is_off_its_nodes or not batch:
            continue
        with suppress(UsageError, IndexError):  # a damaged record proves nothing
            if (listed := members(batch)) and (held := holders(batch)) is not None:
                indices = [] if job.state == "PENDING" else [i for i in held if held[i] == job_id]
                own = (listed[index][0] for index in indices)
                found += [f"{job_id}/{run.id}" for run in own if run in runs and not run.exists]
                continue
            if listed:
                run, _ = listed[commands.array_index(job_id)]
                is_orphan = run in runs and not run.exists
            else:  # the whole root was deleted, and with it the record of which run this was
                is_orphan = job.state != "PENDING" and batch.name not in claimed()
            if is_orphan:
                found.append(job_id)
    return found


def _holders(batch: JobBatch) -> dict[int, str] | None:
    """Return the job that has each run, by the run's index, or None unless the batch is packed."""
    if not (folder := PackedFolder(batch)).exists:
        return None
    return {index: name.partition(".")[0] for index, name in folder.tickets.holders().items()}


def _cancel_whole_jobs(found: list[str]) -> None:
    # A packed job has other runs too. The orphan's keeper soon finds its folder gone, and ends it.
    commands.cancel([job_id for job_id in found if "/" not in job_id])


def _claimed_batches(root: Root) -> set[str]:
    return {submission.batch for run in root.runs() for submission in run.submissions()}
