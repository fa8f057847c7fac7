import pytest

from hpcseq.runs.records import Decision
from hpcseq.supervise.coordinator.durability import may_stay_in_memory

RESTART = Decision("restart", "")
ON_A_SPARE = Decision("restart", "", replaced={"n2": "n3"})


@pytest.mark.parametrize(
    ("decision", "hosts", "is_overdue", "may_stay"),
    [
        (RESTART, ["n1"], False, True),
        (RESTART, ["n1"], True, False),
        (Decision("restart", "", delay_s=3), ["n1"], False, False),
        (ON_A_SPARE, ["n1", "n2"], False, True),
        (ON_A_SPARE, ["n2"], False, False),
        *[(Decision(end, ""), ["n1"], False, False) for end in ("requeue", "cancel", "fail")],
        (Decision("complete", ""), ["n1"], False, False),
    ],
)
def test_a_step_stays_in_memory_only_for_a_prompt_restart(decision, hosts, is_overdue, may_stay):
    assert may_stay_in_memory(decision, hosts, is_overdue) == may_stay
