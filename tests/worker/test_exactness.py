"""A resume is exact, or says that it is not."""

import os
import random
from signal import SIGKILL, SIGTERM

import pytest

from tests.harness import python
from tests.worker import loop_parts
from tests.worker.loop_parts import (
    EXACT_DATA,
    INEXACT_DATA,
    NEVER,
    PLACES,
    STEPS,
    Fault,
    Parts,
    result,
)


def scenario(seed):
    """A loop, its faults, and the steps between its checkpoints. Each kind of data has its turn."""
    choose, kinds = random.Random(seed).choice, EXACT_DATA + INEXACT_DATA
    parts = Parts(
        data=kinds[seed % len(kinds)],
        generator=choose(list(loop_parts.DRAWS)),
        dropout=choose([False, True]),
        batch_norm=choose([False, True]),
        scheduler=choose([None, *PLACES]),
        averaging=choose([None, *PLACES]),
        validation=choose([None, *PLACES]),
        validation_workers=choose([False, False, True]),
        accumulate=choose([1, 1, 1, 1, 2]),
    )
    steps = sorted(choose(range(1, STEPS + 1)) for _ in range(choose([1, 2])))
    # State that the Loop was not given leaves no trace if a kill follows an epoch's checkpoint
    # before the next batch is read.
    places = PLACES if parts.data in EXACT_DATA else ["step", "bottom"]
    faults = [Fault(choose(places), step, choose([SIGKILL, SIGTERM])) for step in steps]
    return parts, faults, choose([2, 3, 4, 5, 7])


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXACTNESS_SEEDS", 34))))
def test_a_resume_is_exact_or_says_that_it_is_not(seed):
    parts, faults, every = scenario(seed)
    undisturbed, warnings = result(parts, [], NEVER)
    assert warnings == []
    resumed, warnings = result(parts, faults, every)
    if parts.must_be_exact:
        assert warnings == []
    if not any(text.startswith("not exact: ") for text in warnings):
        assert resumed == undisturbed


@pytest.mark.parametrize(
    ("parts", "every"),
    [
        (Parts("randperm", dropout=True, batch_norm=True, validation="top", scheduler="top"), 7),
        (Parts("shuffle buffer", dropout=True), 7),
        (Parts("loader", validation="bottom", validation_workers=True), 7),
        (Parts("accelerate", averaging="bottom", validation="bottom"), 5),
        (Parts("generator function", own_iterator=True), 7),
    ],
)
def test_a_textbook_loop_resumes_exactly(parts, every):
    assert result(parts, [Fault("step", 8, SIGKILL)], every) == (result(parts, [], NEVER)[0], [])


@pytest.mark.parametrize(
    ("parts", "every", "reason"),
    [
        (Parts("shuffled in place"), 7, "batch 1 of epoch 1 is not what it was"),
        (Parts("shuffled in place", validation="bottom"), NEVER, "the batch of step 6 is not"),
        (Parts("endless shuffle buffer"), 7, "the same random generator"),
        (Parts(accumulate=2), 7, "its gradients were not saved"),
        (Parts("loader", own_iterator=True), 7, "a DataLoader that has started over"),
    ],
)
def test_a_resume_that_is_not_exact_gives_the_reason(parts, every, reason):
    _, [warning] = result(parts, [Fault("step", 8, SIGKILL)], every)
    assert warning.startswith("not exact: ")
    assert reason in warning


def test_a_stateful_loader_is_checked_after_a_stop_too():
    _, [warning] = result(Parts("stateful workers"), [Fault("step", 8, SIGTERM)], NEVER)
    assert "the batch of step 9 is not what it was" in warning


THREE_RANKS = """
import os, torch, hpcseq

hpcseq.join()
loop = hpcseq.Loop(model=torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)))
for step in loop.steps(3):
    if (step, os.environ["HPCSEQ_ATTEMPT"]) == (2, "1"):
        os.kill(os.getpid(), 9)
    assert (step, os.environ["HPCSEQ_ATTEMPT"]) != (3, "2")
"""


def test_the_log_and_why_say_what_the_ranks_make_inexact(user):
    run = user.run("resources.procs_per_node=3", "checkpoint.every=1", *python(THREE_RANKS), code=1)
    user("resume", run["id"], "resources.procs_per_node=1")
    assert "not exact: the number of ranks was 3" in user("logs", run["id"]).stdout
    assert "not exact: DistributedDataParallel regroups" in user("why", run["id"]).stdout
