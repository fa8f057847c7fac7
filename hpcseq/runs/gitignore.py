"""Keeping a root out of git, without hiding any file of the user's."""

from fnmatch import fnmatchcase

from hpcseq.runs import files
from hpcseq.runs.names import CACHE
from hpcseq.runs.root import RUN_IDS, Root

_FOLDERS = (".aside", ".code", ".code-manifests", ".doctor", ".drill", ".jobs")


def add_to(root: Root) -> None:
    """Write a .gitignore that names hpcseq's own folders, unless the root has one."""
    file = root.dir / ".gitignore"
    if files.exists(file):
        return
    names = (path.name for path in root.dir.iterdir())
    theirs = [n for n in names if n not in (*_FOLDERS, CACHE) and not root.run(n).exists]
    patterns = [f"/{name}/" for name in _FOLDERS]
    if not any(fnmatchcase(name, RUN_IDS) for name in theirs):  # as `results-2026010112` does
        patterns.append(f"/{RUN_IDS}/")
    if not theirs:  # or else these two names may be in use for the user's own things too
        patterns += [f"/{CACHE}/", f"/{file.name}"]
    files.write_best_effort(file, "\n".join(["# Written by hpcseq.", *patterns, ""]).encode())
