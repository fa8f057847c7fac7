import shlex
import subprocess

import pytest

ASCII = "LC_ALL=C PYTHONUTF8=0 PYTHONCOERCECLOCALE=0"


def shell(user, line):
    line = line.replace("hpcseq", f"{shlex.quote(user.python)} -m hpcseq")
    return subprocess.run(
        ["bash", "-c", line], cwd=user.home, env=user.env, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r"hpcseq run -- echo $'caf\xe9'", "write it in UTF-8"),
        (r"mkdir $'\xe9'; cd $'\xe9'; hpcseq run -- true", "the current folder"),
        (rf"{ASCII} hpcseq run -- echo $'\xc3\xa9'", "PYTHONUTF8=1"),
        ("hpcseq status --json > /dev/full", "No space left on device"),
        ("hpcseq --help > /dev/full", "No space left on device"),
        ("hpcseq run -- true >&-", "standard output is closed"),
        ("ln -s loop loop; HPCSEQ_ROOT=loop hpcseq status", "levels of symbolic links"),
        ("HPCSEQ_ROOT='~nobody-at-all' hpcseq status", "no user's home"),
        ("mkdir a; cd a; rmdir ../a; HPCSEQ_ROOT= hpcseq status", "has been deleted"),
        (f"hpcseq run --config-dir {'a' * 300}", "File name too long"),
    ],
    ids=lambda text: text[:30],
)
def test_odd_input_gets_one_line_and_starts_nothing(user, line, message):
    done = shell(user, line)
    [said] = done.stderr.splitlines()
    assert (done.returncode, message in said) == (2, True), said
    assert not user.root.exists()


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "<&-"])
def test_a_refusal_keeps_its_exit_code_without_the_other_streams(user, redirection):
    done = shell(user, f"hpcseq why nothing {redirection}")
    assert (done.returncode, done.stdout) == (2, "")
