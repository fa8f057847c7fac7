"""All that `hpcseq.submit` does before it claims a run works from several threads at once."""

import subprocess
import sys

from tests.harness import REPOSITORY


def test_threads_compose_snapshot_and_prepare_without_mixing_anything_up(tmp_path):
    # In a fresh process, since Hydra's singletons are at risk only while they are first created.
    program = REPOSITORY / "tests/config/from_threads.py"
    done = subprocess.run([sys.executable, program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
