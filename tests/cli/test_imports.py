import sys

import pytest

IMPORTED = """
import sys
from hpcseq.cli.main import main
try:
    main()
finally:
    print("imported:", *sorted({"hydra", "numpy", "submitit", "textual", "torch"} & {*sys.modules}))
"""


@pytest.mark.parametrize("words", ["--help", "completion bash", "status", "clean"])
def test_a_quick_command_imports_no_slow_library(user, words):
    assert user.shell(sys.executable, "-c", IMPORTED, *words.split()).endswith("imported:")
