"""What a trace says of the steps and of each restart."""

import itertools
import statistics
from typing import NamedTuple

PHASES = ("notice, save", "teardown, start", "imports", "join", "build", "load", "first step")


class Step(NamedTuple):
    number: int
    began: float
    own_s: float  # the training itself
    whole_s: float  # until the next began, so with the `Loop`'s work or a save's stall


class Restart(NamedTuple):
    phases: list[float]  # seconds in each of `PHASES`
    resumed: int  # the step that the new ranks went on from
    lost: int  # steps that a rank had finished, and that were run again

    @property
    def to_end_s(self):
        """The time from the kill to the end of the first step."""
        return sum(self.phases)

    def down_s(self, own_s):
        """Return the time to the next step. What the first takes beyond a usual `own_s` counts."""
        return self.to_end_s - own_s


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


def steps_of(job, since=0):
    """Return the steps of rank 0 that began from that time on, and that another followed."""
    marks = [m for m in job.marks if m.rank == 0 and m.event in ("began", "ended")]
    return [
        Step(began.step, began.time, ended.time - began.time, following.time - began.time)
        for began, ended, following in zip(marks, marks[1:], marks[2:], strict=False)
        if began.event == "began" and began.time >= since and began.pid == following.pid
    ]


def delay_s(steps, usual):
    """Return by how much the steps together took longer than the `usual` ones would have."""
    usual_s = statistics.median(step.whole_s for step in usual)
    return max(0, sum(step.whole_s - usual_s for step in steps))


def own_s(steps):
    """Return the median time of the training itself in a step."""
    return statistics.median(step.own_s for step in steps)


def spread(values, digits=2):
    """Return the median with the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
