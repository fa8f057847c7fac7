"""Ranks under a container runtime, or whatever else `cluster.prefix` names."""

import os

import pytest

from hpcseq.supervise.keeper import prefix
from tests.conftest import lacking


@pytest.mark.parametrize(
    ("words", "levels"),
    [
        ([], []),
        (["nice"], ["ok"]),
        (["env", "-u", "HPCSEQ_RUN_DIR"], ["error"]),
        (["sh", "-c", "echo usage; exit 2"], []),
        (["no-such-runtime"], ["error"]),
        (["usr/bin/nice"], ["ok"]),
    ],
)
def test_only_a_prefix_that_is_missing_or_seen_to_hide_variables_is_refused(words, levels):
    variables = os.environ | dict.fromkeys([*prefix.NEEDED, *prefix.NEEDED_TO_SAVE], "1")
    assert [found.level for found in prefix.check(words, variables, "/")] == levels


def test_a_prefix_that_clears_the_environment_fails_the_run_and_is_named(user):
    run = user.run("cluster.prefix=[env,-i]", "--", "touch", "trained", code=1)
    assert "cluster.prefix (env -i) hides RANK, " in user.why(run)[0]["message"]
    assert not (user.home / "trained").exists()


def test_the_stop_signal_spares_the_process_that_serves_the_containers_files(user):
    if not os.access("/dev/fuse", os.R_OK):
        lacking("/dev/fuse cannot be opened")
    script = """
    (
        trap 'touch unmounted' TERM
        touch mounted
        until [ -e saved ]; do sleep 0.1; done
    ) 3</dev/fuse &
    trap 'touch saved; wait; exit' TERM
    until [ -e mounted ]; do sleep 0.1; done
    touch "$HPCSEQ_RUN_DIR/paused-1"
    while :; do sleep 0.1; done
    """
    run = user.start("--", "sh", "-c", script)
    user.paused(run)
    user("cancel", run["id"])
    assert (user.home / "saved").exists()
    assert not (user.home / "unmounted").exists()
