"""What a trace says of each restart. Every figure of the benchmark has its definition here."""

import itertools
import statistics
from typing import NamedTuple

PHASES = ("notice, save", "teardown, start", "imports", "join", "build", "load", "first step")


class Restart(NamedTuple):
    phases: list[float]  # seconds in each of `PHASES`
    resumed: int  # the step that the new ranks went on from
    lost: int  # steps that a rank had finished, and that were run again

    @property
    def to_end_s(self):
        """The time from the kill to the end of the first step."""
        return sum(self.phases)

    def down_s(self, step_s):
        """Return the time to the next step. What the first takes beyond `step_s` counts."""
        return self.to_end_s - step_s


def restart_after(job, kill):
    """Return the restart that followed the kill at this time. The slower rank sets each moment.

    A step ends when the next begins, so it includes what the script does between the two.
    """
    starts = [mark for mark in job.marks if mark.event == "started" and mark.time > kill]
    old = {mark.pid for mark in job.marks if mark.event == "started" and mark.time < kill}
    # A rank that never took a step, as after a failed rendezvous, only adds to the teardown.
    stepped = {mark.pid for mark in job.marks if mark.event == "began"}
    pids = [next(m.pid for m in starts if m.rank == rank and m.pid in stepped) for rank in (0, 1)]
    marks = [[mark for mark in job.marks if mark.pid == pid] for pid in pids]
    moments = [
        max([mark.time for mark in own if mark.event == event][index] for own in marks)
        for event, index in [
            *((event, 0) for event in ("started", "imported", "joined", "built", "began")),
            ("began", 1),
        ]
    ]
    moments = [kill, min(job.saving_ended(kill), moments[0]), *moments]
    resumed = next(mark.step for mark in marks[0] if mark.event == "began") - 1
    ends = [mark for mark in job.marks if mark.event == "ended" and mark.pid in old]
    finished = max({mark.rank: mark.step for mark in ends}.values())
    return Restart([b - a for a, b in itertools.pairwise(moments)], resumed, finished - resumed)


def step_times(job, since, until):
    """Return the duration of each step of rank 0 that lay between the two times."""
    began = [m for m in job.marks if (m.event, m.rank) == ("began", 0) and since <= m.time <= until]
    return [b.time - a.time for a, b in itertools.pairwise(began) if a.pid == b.pid]


def spread(values, digits=2):
    """Return the median with the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
