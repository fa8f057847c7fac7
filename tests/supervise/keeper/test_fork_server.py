"""A rank from the fork server starts at once, and cannot tell."""

import json
import os
import sys
from pathlib import Path

import pytest

from hpcseq.runs.folder import RunFolder
from tests.harness import keeper_of, program, python, until

# To try other versions, list their interpreters in this variable. They need no package.
PYTHONS = os.environ.get("FORK_SERVER_PYTHONS", "").split() or [sys.executable]
every_python = pytest.mark.parametrize("interpreter", PYTHONS, ids=lambda path: Path(path).name)

# `colorsys` stands for a slow library: only a warm rank has it before the line that imports it.
OBSERVANT = """
import json, os, random, signal, sys, threading
is_warm = "colorsys" in sys.modules
import colorsys
seen = {
    "name": __name__, "file": globals().get("__file__"), "argv": sys.argv, "path": sys.path,
    "cwd": os.getcwd(), "variables": sorted(os.environ), "threads": threading.active_count(),
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])), "input": sys.stdin.read(),
    "files": len(os.listdir("/proc/self/fd")), "leads": os.getsid(0) == os.getpid(),
    "comm": open("/proc/self/comm").read(), "main": sys.modules["__main__"].__dict__ is globals(),
}
attempt = int(os.environ["HPCSEQ_ATTEMPT"])
print(json.dumps([is_warm, attempt, random.random(), seen]))
if attempt < 3:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def printed(run, attempt):
    return Path(run["dir"], f"attempts/{attempt}/rank-0.log").read_text()


def were_warm(run):
    return [attempt.ranks[0].warm for attempt in RunFolder(Path(run["dir"])).attempts()]


@every_python
@pytest.mark.parametrize("words", [["job/__main__.py"], ["-m", "job"], ["-c", OBSERVANT]], ids=len)
def test_a_warm_rank_sees_what_a_cold_one_does(user, words, interpreter):
    user.write("job/__main__.py", OBSERVANT)
    command = ["--", interpreter, *words, "a b", "-x"]
    warm, cold = user.run(*command), user.run("name=cold", "restart.standby=false", *command)
    is_warm, attempts, draws, seen = zip(
        *(json.loads(printed(run, n)) for run in (warm, cold) for n in (1, 2, 3)), strict=True
    )
    assert is_warm == (False, True, True, False, False, False)
    assert (*were_warm(warm), *were_warm(cold)) == is_warm
    assert attempts == (1, 2, 3) * 2
    assert len(set(draws)) == 6
    assert list(seen) == [seen[-1]] * 6


def test_the_users_own_modules_run_anew_in_every_attempt(user):
    user.write("own.py", "import os\nATTEMPT = os.environ['HPCSEQ_ATTEMPT']")
    source = "import own, os\nprint(own.ATTEMPT)\nif own.ATTEMPT == '1': os.abort()"
    assert printed(user.run(*python(source)), 2) == "2\n"


SETS_THREADS = """
import importlib, os, sys
attempt = int(os.environ["HPCSEQ_ATTEMPT"])
os.environ["OMP_NUM_THREADS"] = "2" if attempt < 4 else "1"
is_warm = "torch" in sys.modules
import torch
print(is_warm, torch.get_num_threads(), torch.cuda.is_initialized(), torch.rand(()).item())
if attempt < 4:
    os.kill(os.getpid(), 9)
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="torch takes a thread a core at most")
@pytest.mark.parametrize("line", ["import torch", "torch = importlib.import_module('torch')"])
def test_a_variable_set_before_importing_torch_takes_effect(user, line):
    run = user.run(*python(SETS_THREADS.replace("import torch", line)))
    lines = [printed(run, attempt).splitlines()[-1].rsplit(" ", 1) for attempt in (1, 2, 3, 4)]
    facts, draws = zip(*lines, strict=True)
    assert facts == ("False 2 False", "True 2 False", "True 2 False", "False 1 False")
    assert len(set(draws)) == 4
    assert "sets OMP_NUM_THREADS differently" in printed(run, 4)


def test_a_rank_starts_afresh_if_its_fork_server_has_died(user):
    run = user.start(*program("bare", "pause:attempt=1", "kill:attempt=1"))
    keeper = keeper_of(user.paused(run), 0)
    [server] = until(lambda: [p for p in keeper.children() if p.name() == "hpcseq-forksrv"])
    server.kill()
    user.release(run)
    assert user.wait(run)["attempt"] == 2


def test_a_fork_server_whose_keeper_is_killed_runs_nothing(user):
    run = user.start(*program("bare", "pause:attempt=1"))
    keeper = keeper_of(user.paused(run), 0)
    [server] = until(lambda: [p for p in keeper.children() if p.name() == "hpcseq-forksrv"])
    keeper.kill()
    assert user.wait(run)["attempt"] == 2
    until(lambda: server not in user.processes())


def test_a_library_imported_after_logging_is_set_up_is_imported_anew(user):
    source = """
import logging, os, sys
logging.basicConfig()
print("yaml" in sys.modules)
import yaml
os.environ["HPCSEQ_ATTEMPT"] == "2" or os.abort()
"""
    assert printed(user.run(*python(source)), 2) == "False\n"


def install(user, **libraries):
    for name, source in libraries.items():
        folder = user.write(f".env/site-packages/{name}.py", source).parent
    user.env["PYTHONPATH"] = str(folder)


def outputs(user, first_lines, shown, interpreter=sys.executable):
    """What a program prints in its first attempt, and then in two from the fork server."""
    source = f"""{first_lines}
import os
print({shown})
os.environ["HPCSEQ_ATTEMPT"] == "3" or os.kill(os.getpid(), 9)
"""
    user.env["TMPDIR"] = str(user.home)
    run = user.run("--", interpreter, "-c", source)
    assert were_warm(run) == [False, True, True]
    return [printed(run, attempt) for attempt in (1, 2, 3)]


AT_THE_TOP, LATER = "import library", "import random; random.seed(1); import library"
EFFECTS = {
    "seeds": "import random\nrandom.seed(0)\nsee = random.random",
    "opens": "file = open(__file__)\nsee = file.read",
    "makes a folder": (
        "import os, tempfile\nfolder = tempfile.mkdtemp()\nsee = lambda: os.rmdir(folder)"
    ),
}


@every_python
@pytest.mark.parametrize("first_lines", [AT_THE_TOP, LATER], ids=["at the top", "later"])
@pytest.mark.parametrize("effect", EFFECTS)
def test_a_librarys_side_effects_are_those_of_a_cold_start(user, effect, first_lines, interpreter):
    install(user, library=EFFECTS[effect])
    cold, *warm = outputs(user, first_lines, "library.see()", interpreter)
    assert warm == [cold, cold]


@pytest.mark.parametrize(
    ("first_lines", "library"),
    [
        (AT_THE_TOP, "import numpy\nnumpy.random.seed(0)\nsee = numpy.random.rand"),
        (f"import numpy.random\n{LATER}", "from numpy.random import seed, rand as see\nseed(0)"),
        (AT_THE_TOP, "import torch\ntorch.manual_seed(0)\nsee = lambda: torch.rand(())"),
        (LATER, "import random\nrandom.random()\nsee = random.random"),
    ],
    ids=["numpy", "numpy later", "torch", "a draw after the program's seed"],
)
def test_global_generators_are_as_in_a_cold_start(user, first_lines, library):
    install(user, library=library)
    cold, *warm = outputs(user, first_lines, "library.see()")
    assert warm == [cold, cold]


@pytest.mark.parametrize("made", ["random.Random({})", "numpy.random.default_rng({})"])
def test_a_librarys_own_generator_repeats_only_if_it_was_seeded(user, made):
    source = f"import random, numpy\nseeded, unseeded = {made.format(1)}, {made.format('')}"
    install(user, library=source)
    lines = outputs(user, AT_THE_TOP, "library.seeded.random(), library.unseeded.random()")
    seeded, unseeded = zip(*map(str.split, lines), strict=True)
    assert (len(set(seeded)), len(set(unseeded))) == (1, 3)


@every_python
def test_only_a_library_with_side_effects_and_those_after_it_are_imported_cold(user, interpreter):
    log = "with open('imports', 'a') as log: log.write('library ')"
    harmless = "import random, tempfile\nrandom.random()\ntempfile.TemporaryDirectory().cleanup()"
    install(
        user,
        harmless=f"{harmless}\nimport os\npid = os.getpid()",
        library=f"{log}\nfile = open(__file__)",
        dependent="import library",
    )
    first_lines = "import sys, harmless, library\nknown = set(sys.modules)\nimport dependent"
    shown = "'dependent' in known, sys.modules['harmless'].pid == os.getpid()"
    lines = outputs(user, first_lines, shown, interpreter)
    assert lines == ["False True\n", "False False\n", "False False\n"]
    assert (user.home / "imports").read_text() == "library " * 3


@every_python
@pytest.mark.parametrize("line", ["import library", "importlib.import_module('library')"])
def test_a_preloaded_library_sets_its_variables_when_it_is_imported(user, line, interpreter):
    install(user, library="import os\nos.environ['SET'] = '1'")
    before = "before = 'library' in sys.modules, os.getenv('SET')"
    first_lines = f"import importlib, os, sys\n{before}\n{line}"
    lines = outputs(user, first_lines, "*before, os.getenv('SET')", interpreter)
    assert lines == ["False None 1\n", "True None 1\n", "True None 1\n"]


def test_an_untested_python_starts_cold(user):
    newer = "import os, sys\nif 'RANK' in os.environ: sys.version_info = (3, 99, 0)"
    install(user, sitecustomize=newer)
    run = user.run(*python("import os\nos.environ['HPCSEQ_ATTEMPT'] == '2' or os.abort()"))
    assert were_warm(run) == [False, False]
