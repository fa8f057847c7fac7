"""What every Python of a rank runs first, since the keeper puts this folder on its PYTHONPATH.

That may be any Python, such as one in a container, so nothing in this folder imports hpcseq.
`hpcseq/ipc/variables.py` describes the variables. In order, this file:

1. shields a `multiprocessing` worker from Slurm's SIGTERM (`hpcseq_shield`);
2. takes the project's code from its snapshot;
3. runs the `sitecustomize` that it shadows, if there is one;
4. lets a Lightning or Hugging Face trainer ask for hpcseq's callback (`hpcseq_callbacks`), joins
   the run's attempts in its tracker (`hpcseq_trackers`), signs build locks (`hpcseq_build_locks`),
   and checks an inner torchrun (`hpcseq_launchers`), each by patching a library as it is imported,
   and puts compile caches on the node (`hpcseq_compile_caches`);
5. forks off the fork server (`hpcseq_fork_server`, with `hpcseq_imports` and `hpcseq_effects`),
   or on a spare node becomes it (`hpcseq_placeholders`);
6. lists the packages (`hpcseq_packages`), records how this Python ends (`hpcseq_exit`), and starts
   the thread that reports its stacks (`hpcseq_stacks`);
7. shields a program that saves on another signal than SIGTERM (`hpcseq_shield`).

Running keepers hold this folder's path, and may be of an older release than the files in it.
"""

import json
import os
import sys
from importlib import machinery, util
from pathlib import Path
from typing import Any


def use_snapshot(project: Path, snapshot: Path) -> None:
    """Take the project's code from its snapshot, and leave the working folder as it is."""

    def copy_of(name: str) -> "Path | None":
        path = Path(name).resolve()
        if project not in (path, *path.parents):
            return None
        copy = snapshot / path.relative_to(project)
        # What was left out of the snapshot is a link back to the project.
        return copy if copy.resolve() == copy and copy.exists() else None

    def find_in_copy(entry: str) -> Any:
        copy = copy_of(entry)
        if not copy or not copy.is_dir():
            raise ImportError(entry)
        return find_in_folder(str(copy))

    script = sys.argv[0]
    if script not in ("", "-", "-c", "-m") and (copy := copy_of(script)) and copy.is_file():
        command = getattr(sys, "orig_argv", [sys.executable, *sys.argv])
        options = command[1 : len(command) - len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *options, str(copy), *sys.argv[1:]])
    find_in_folder = next(hook for hook in sys.path_hooks if "FileFinder" in repr(hook))
    sys.path_hooks.insert(0, find_in_copy)
    sys.path_importer_cache.clear()
    # setuptools' editable installs bypass sys.path, with a table of their own.
    finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
    for finder in finders:
        for package, folder in getattr(finder, "MAPPING", {}).items():
            finder.MAPPING[package] = str(copy_of(folder) or folder)


def run_shadowed_sitecustomize() -> None:
    here = Path(__file__).parent
    spec = machinery.PathFinder.find_spec(__name__, [p for p in sys.path if Path(p) != here])
    if spec and spec.loader:
        spec.loader.exec_module(util.module_from_spec(spec))


def exit_at_the_program(frame: Any, *_: object) -> None:
    if frame.f_globals.get("__name__") == "__main__":
        os._exit(1)


# A spare node must not run the program, as Python would after an error in this file.
if json.loads(os.environ.get("HPCSEQ_STANDBY", "{}")).get("is_spare"):
    sys.setprofile(exit_at_the_program)

if "HPCSEQ_SHIELDED_BY" in os.environ:
    import hpcseq_shield  # type: ignore[import-not-found]

    hpcseq_shield.shield_if_worker()

if code := json.loads(os.environ.get("HPCSEQ_CODE", "null")):
    use_snapshot(*map(Path, code))

run_shadowed_sitecustomize()

# Before the fork server, which may import the libraries that it patches.
import hpcseq_callbacks  # type: ignore[import-not-found]  # noqa: E402

hpcseq_callbacks.begin()

if tracker := json.loads(os.environ.get("HPCSEQ_TRACKER", "null")):
    import hpcseq_patching
    import hpcseq_trackers  # type: ignore[import-not-found]

    hpcseq_patching.after_import({tracker["name"]: hpcseq_trackers.patch})

import hpcseq_build_locks  # type: ignore[import-not-found]  # noqa: E402
import hpcseq_compile_caches  # type: ignore[import-not-found]  # noqa: E402
import hpcseq_launchers  # type: ignore[import-not-found]  # noqa: E402

hpcseq_compile_caches.begin()
hpcseq_build_locks.begin()
hpcseq_launchers.begin()

# Imported before the fork server begins, since importing the first sets a variable.
import hpcseq_exit  # type: ignore[import-not-found]  # noqa: E402
import hpcseq_packages  # type: ignore[import-not-found]  # noqa: E402
import hpcseq_stacks  # type: ignore[import-not-found]  # noqa: E402

offer = os.environ.pop("HPCSEQ_STANDBY", None)
if offer and hasattr(sys, "orig_argv"):  # from Python 3.10 on
    import hpcseq_fork_server

    hpcseq_fork_server.begin(json.loads(offer))

hpcseq_packages.note()
hpcseq_stacks.begin(hpcseq_exit.is_nested)
hpcseq_exit.begin()

if stop_signal := os.environ.get("HPCSEQ_STOP_SIGNAL"):
    import hpcseq_shield

    hpcseq_shield.shield_once_handled(int(stop_signal), hpcseq_exit.is_nested)
