"""Which libraries the fork server should preload.

`leading` finds those at the top of the program, by reading its source. `Journal` lists those that
a running rank turns out to need.
"""

import ast
import json
import os
import sys
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import machinery, util
from pathlib import Path
from typing import Any, NamedTuple

import hpcseq_effects as effects
import hpcseq_internals as internals

_SITE_FOLDERS = {"site-packages", "dist-packages"}  # also on PYTHONPATH, after `module load`
Changes = dict[str, str | None]  # to the environment; None is a deletion


class Import(NamedTuple):
    """One import of a library, with the environment and `sys.path` under which it was made."""

    module: str
    names: list[str]  # as in `from module import names`
    changes: Changes  # that the program had made by then
    path: list[str]


def changes_since(before: Mapping[str, str]) -> Changes:
    now = dict(os.environ)
    return {name: now.get(name) for name in {*before, *now} if before.get(name) != now.get(name)}


def apply_changes(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def leading() -> list[Import]:
    """Return the imports that the program makes before anything else, so cannot influence."""
    started_as, program = sys.argv[0], sys.orig_argv[-len(sys.argv)]
    folder = {"-c": "", "-m": str(Path.cwd())}.get(started_as, str(Path(program).resolve().parent))
    own_path = sys.path[:]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)  # as Python will, once it starts the program
    found: list[Import] = []
    try:
        with suppress(OSError, SyntaxError, ValueError, ImportError):
            if started_as == "-m":
                found.extend(_in_main_module(program))
            else:
                source = program if started_as == "-c" else Path(program).read_bytes()
                found.extend(_in_source(source, "", set()))
    finally:
        sys.path[:] = own_path
    return found


# A scan yields imports, and returns whether it got to the end without meeting other code.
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
            if spec := _spec(name):
                if not (yield from _in_file(spec, seen)):
                    return False
            elif name in packages:  # one of `names` need not be a module
                return False
    return True


def _in_file(spec: Any, seen: set[str]) -> _Scan:
    if spec.origin is None:  # a folder with no __init__.py
        return True
    return (yield from _in_source(Path(spec.origin).read_bytes(), spec.parent, seen))


def _spec(name: str) -> machinery.ModuleSpec | None:
    """Find a module as `util.find_spec` does, but without running the packages above it."""
    package = name.rpartition(".")[0]
    if not package:
        return util.find_spec(name)
    folders = getattr(_spec(package), "submodule_search_locations", None)
    with suppress(KeyError):  # a nested folder with no __init__.py asks for its imported parent
        return machinery.PathFinder.find_spec(name, list(folders)) if folders else None
    return None


def is_library(module: str) -> bool:
    """Return whether it is Python's own or an installed release. The user's code must run anew."""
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
    """Return the top-level modules of what pip installed from a folder or a repository."""
    found: set[str] = set()
    for folder in (each for each in sys.path if Path(each).name in _SITE_FOLDERS):
        for origin in Path(folder).glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError):
                if "archive_info" not in json.loads(origin.read_bytes()):
                    lines = origin.with_name("RECORD").read_text().splitlines()
                    found |= {line.replace("/", ".").partition(".")[0] for line in lines}
    return found


class PreloadFilter:
    """Which libraries may still be preloaded, once one has had side effects.

    Later libraries may build on that one, so from then on only torch and Python's own may be.
    """

    def __init__(self) -> None:
        self._preloadable: set[str] | None = None  # None while all are

    def note_side_effects(self, had_torch: bool) -> None:
        """Note such a library, given whether torch was imported before it."""
        if self._preloadable is None:
            self._preloadable = {*sys.stdlib_module_names, "torch"}
        if "torch" in sys.modules and not had_torch:  # it may have prepared torch's import
            self._preloadable.discard("torch")

    def excludes(self, module: str) -> bool:
        return self._preloadable is not None and module.partition(".")[0] not in self._preloadable


class _UnderWay(NamedTuple):
    entry: Import
    check: effects.SideEffectCheck | None
    had_torch: bool


class Journal:
    """Appends each library import that succeeds in this rank to a file, for the fork server.

    It is a finder on `sys.meta_path` that never finds anything.
    """

    def __init__(self, file: str, preload_filter: PreloadFilter) -> None:
        self._filter = preload_filter
        self._file, self._pid, self._environment = file, os.getpid(), dict(os.environ)
        self._outermost, self._home = "", Path().stat().st_ino
        self._under_way: dict[weakref.ref[Any], _UnderWay] = {}

    def find_spec(self, name: str, *_: object) -> None:
        if not internals.is_finding_for_import() or internals.is_being_imported(self._outermost):
            return
        if not is_library(name):
            return
        self._outermost = name
        if self._filter.excludes(name) or not self._can_be_preloaded(name):
            return
        entry = Import(name, [], changes_since(self._environment), list(map(str, sys.path)))
        # The end of its lock tells of the import's end. A wrapper would show in tracebacks.
        lock = internals.import_lock(name)
        # Checked here, since preloading would repeat the effect, and might truncate a file.
        check = None
        if not _is_torch_or_stdlib(name):
            check = effects.SideEffectCheck(name, has_program_run=True)
        under_way = _UnderWay(entry, check, had_torch="torch" in sys.modules)
        self._under_way[weakref.ref(lock, self._on_import_end)] = under_way

    def _can_be_preloaded(self, name: str) -> bool:
        """Return False once the program has set up logging or changed its folder.

        Libraries look at both as they load.
        """
        if _is_torch_or_stdlib(name):
            return True
        root_logger = getattr(sys.modules.get("logging"), "root", None)
        is_at_home = Path().stat().st_ino == self._home
        return is_at_home and not getattr(root_logger, "handlers", None)

    def _on_import_end(self, lock: weakref.ref[Any]) -> None:
        entry, check, had_torch = self._under_way.pop(lock)
        if check and check.end():
            self._filter.note_side_effects(had_torch)
        elif entry.module in sys.modules and os.getpid() == self._pid:
            with suppress(OSError), Path(self._file).open("a") as file:
                file.write(f"{json.dumps(entry)}\n")


def _is_torch_or_stdlib(module: str) -> bool:
    return module.partition(".")[0] in ("torch", *sys.stdlib_module_names)


def read_journal(file: Any) -> Iterator[Import]:
    """Yield the entries that an open journal has gained since it was last read."""
    for line in file.readlines():
        with suppress(ValueError):
            yield Import(*json.loads(line))
