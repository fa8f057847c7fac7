"""Which libraries a program imports: those at its top, and those that it turns out to need.

Like everything in this folder it runs in the rank's own Python, and imports nothing of ours.
"""

import ast
import json
import os
import sys
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import _bootstrap, machinery, util
from pathlib import Path
from typing import Any, NamedTuple

import hpcseq_effects as effects

_SITE_FOLDERS = {"site-packages", "dist-packages"}  # on PYTHONPATH too, as modules put them
Changes = dict[str, str | None]  # to the environment; None is a deletion


class Import(NamedTuple):
    module: str
    names: list[str]  # as in `from module import names`
    changes: Changes  # that the program had made by then
    path: list[str]


def changes_since(before: Mapping[str, str]) -> Changes:
    now = dict(os.environ)
    return {name: now.get(name) for name in {*before, *now} if before.get(name) != now.get(name)}


def apply(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def leading() -> list[Import]:
    """What the program imports before it does anything else, and so cannot have influenced."""
    started_as, word = sys.argv[0], sys.orig_argv[-len(sys.argv)]
    folder = {"-c": "", "-m": str(Path.cwd())}.get(started_as, str(Path(word).resolve().parent))
    own_path = sys.path[:]
    sys.path[:0] = [] if getattr(sys.flags, "safe_path", False) else [folder]
    found: list[Import] = []
    try:
        with suppress(OSError, SyntaxError, ValueError, ImportError):
            if started_as == "-m":
                found.extend(_in_main_module(word))
            else:
                source = word if started_as == "-c" else Path(word).read_bytes()
                found.extend(_in_source(source, "", set()))
    finally:
        sys.path[:] = own_path
    return found


# Each of these returns whether it got to the end without meeting other code.
_Scan = Generator[Import, None, bool]


def _in_main_module(name: str) -> _Scan:
    spec = _spec(name)
    if spec and spec.submodule_search_locations is not None:
        name, spec = f"{name}.__main__", _spec(f"{name}.__main__")
    package = name.rpartition(".")[0]
    if package and not (yield from _in_import(package, [], set())):
        return False
    return bool(spec) and (yield from _in_file(spec, set()))


def _in_source(source: str | bytes, package: str, seen: set[str]) -> _Scan:
    for statement in ast.parse(source).body:
        match statement:
            case ast.Import(aliases):
                for alias in aliases:
                    if not (yield from _in_import(alias.name, [], seen)):
                        return False
            case ast.ImportFrom(module, aliases, level):
                name = util.resolve_name("." * level + (module or ""), package)
                if not (yield from _in_import(name, [alias.name for alias in aliases], seen)):
                    return False
            case ast.FunctionDef() | ast.ClassDef() | ast.Expr(ast.Constant()):
                continue
            case _:
                return False
    return True


def _in_import(module: str, names: list[str], seen: set[str]) -> _Scan:
    if is_library(module):
        yield Import(module, names, {}, sys.path[:])
        return True
    parts = module.split(".")
    packages = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    for name in (*packages, *(f"{module}.{name}" for name in names)):
        if name not in seen:
            seen.add(name)
            spec = _spec(name)
            if not ((yield from _in_file(spec, seen)) if spec else name not in packages):
                return False
    return True


def _in_file(spec: Any, seen: set[str]) -> _Scan:
    if spec.origin is None:  # a folder with no __init__.py
        return True
    return (yield from _in_source(Path(spec.origin).read_bytes(), spec.parent, seen))


def _spec(name: str) -> machinery.ModuleSpec | None:
    """Unlike `find_spec`, without running the packages on the way."""
    package = name.rpartition(".")[0]
    if not package:
        return util.find_spec(name)
    folders = getattr(_spec(package), "submodule_search_locations", None)
    with suppress(KeyError):  # a nested folder with no __init__.py asks for its imported parent
        return machinery.PathFinder.find_spec(name, list(folders)) if folders else None
    return None


def is_library(module: str) -> bool:
    """Whether it is Python's own or an installed release. The user's code must always run anew."""
    top = module.partition(".")[0]
    try:
        spec = util.find_spec(top)
    except (ImportError, ValueError):
        return False
    if spec is None or top == "hpcseq" or spec.origin in ("built-in", "frozen"):
        return spec is not None
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    if not _SITE_FOLDERS.isdisjoint(Path(place).parts):
        return top == "torch" or top not in _installed_from_source()
    return top in sys.stdlib_module_names and place.startswith(sys.base_prefix)


@cache
def _installed_from_source() -> set[str]:
    """The top-level modules of what pip took from a folder or a repository."""
    found: set[str] = set()
    for folder in (each for each in sys.path if Path(each).name in _SITE_FOLDERS):
        for origin in Path(folder).glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError):
                if "archive_info" not in json.loads(origin.read_bytes()):
                    lines = origin.with_name("RECORD").read_text().splitlines()
                    found |= {line.replace("/", ".").partition(".")[0] for line in lines}
    return found


class Taint:
    """Whether a library has been imported that must always be imported cold.

    Later libraries may build on it, so from then on only torch and Python's own are preloaded.
    """

    def __init__(self) -> None:
        self._preloadable: set[str] | None = None

    def add(self, had_torch: bool) -> None:
        """Note such a library, given whether torch was imported before it."""
        if self._preloadable is None:
            self._preloadable = {*sys.stdlib_module_names, "torch"}
        if "torch" in sys.modules and not had_torch:  # it may have prepared torch's import
            self._preloadable.discard("torch")

    def bars(self, module: str) -> bool:
        return self._preloadable is not None and module.partition(".")[0] not in self._preloadable


class _UnderWay(NamedTuple):
    entry: Import
    watch: effects.Watch | None
    had_torch: bool


class Journal:
    """A finder that finds nothing, and notes each library import of this process that succeeds."""

    def __init__(self, file: str, taint: Taint) -> None:
        self._taint = taint
        self._file, self._pid, self._environment = file, os.getpid(), dict(os.environ)
        self._outermost, self._home = "", Path().stat().st_ino
        self._under_way: dict[weakref.ref[Any], _UnderWay] = {}

    def find_spec(self, name: str, *_: object) -> None:
        outer_spec = getattr(sys.modules.get(self._outermost), "__spec__", None)
        is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"  # and no probe
        if is_import and not getattr(outer_spec, "_initializing", False) and is_library(name):
            self._outermost = name
            if self._taint.bars(name) or not self._can_be_rehearsed(name):
                return
            entry = Import(name, [], changes_since(self._environment), list(map(str, sys.path)))
            # The module's lock lives as long as its import. A wrapper would show in tracebacks.
            lock = _bootstrap._get_module_lock(name)  # type: ignore[attr-defined]
            # Watched here, since a rehearsal would repeat the effect, and might truncate a file.
            watch = None if _is_basic(name) else effects.Watch(name, has_program_run=True)
            under_way = _UnderWay(entry, watch, "torch" in sys.modules)
            self._under_way[weakref.ref(lock, self._note)] = under_way

    def _can_be_rehearsed(self, name: str) -> bool:
        """Libraries look at the logging set-up and the working folder as they load."""
        if _is_basic(name):
            return True
        root_logger = getattr(sys.modules.get("logging"), "root", None)
        is_at_home = Path().stat().st_ino == self._home
        return is_at_home and not getattr(root_logger, "handlers", None)

    def _note(self, lock: weakref.ref[Any]) -> None:
        entry, watch, had_torch = self._under_way.pop(lock)
        if watch and watch.end():
            self._taint.add(had_torch)
        elif entry.module in sys.modules and os.getpid() == self._pid:
            with suppress(OSError), Path(self._file).open("a") as file:
                file.write(f"{json.dumps(entry)}\n")


def _is_basic(module: str) -> bool:
    return module.partition(".")[0] in ("torch", *sys.stdlib_module_names)


def noted(file: Any) -> Iterator[Import]:
    """The entries that a journal has gained."""
    for line in file.readlines():
        with suppress(ValueError):
            yield Import(*json.loads(line))
