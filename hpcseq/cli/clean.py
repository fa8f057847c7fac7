"""`hpcseq clean`"""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hpcseq.console import escaped, notice
from hpcseq.display import output
from hpcseq.launch import cleaning
from hpcseq.monitor import lookup
from hpcseq.monitor.status import Observer
from hpcseq.runs.root import Root

_MAX_NAMED = 6


def main(args: Namespace) -> int:
    root = Root.default()
    named = lookup.find(root, args.runs) if args.runs else None
    for status in Observer(skips_damaged=True).look(named or []):
        if status.is_live:
            notice(f"{status.run.id} is {status.state}, and is left alone")
    removable, remarks = cleaning.find(root, named, args.all)
    for remark in remarks:
        notice(remark)
    if not removable:
        more = "" if args.all else "; --all also takes the last checkpoints of completed runs"
        notice(f"nothing to remove{more}")
        return 0
    sizes = {each.path: each.size_bytes() for each in removable}
    _show(removable, sizes)
    if not (args.yes or _is_confirmed(f"Remove these {_size_text(sum(sizes.values()))}?")):
        notice("nothing was removed; answer y, or add --yes")
        return 1
    # A run may have been resumed or submitted while the question stood.
    removable = [
        each for each in cleaning.find(root, named, args.all).removable if each.path in sizes
    ]
    removed = [each for each in removable if cleaning.remove(each)]
    print(f"freed {_size_text(sum(sizes[each.path] for each in removed))}")
    return 0


def _show(removable: Sequence[cleaning.Removable], sizes: dict[Path, int]) -> None:
    names: dict[str, list[str]] = {}
    totals: Counter[str] = Counter()
    for owner, path, _ in removable:
        names.setdefault(owner, []).append(path.name)
        totals[owner] += sizes[path]
    rows = [("OF", "SIZE", "FOLDERS")]
    for owner, own in names.items():
        listed = " ".join(own[:_MAX_NAMED]) + f" and {len(own) - _MAX_NAMED} more" * (
            len(own) > _MAX_NAMED
        )
        rows.append((escaped(owner), _size_text(totals[owner]), escaped(listed)))
    output.print_table(rows)


def _is_confirmed(question: str) -> bool:
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def _size_text(size_bytes: int) -> str:
    power = min(4, max(1, (size_bytes.bit_length() - 1) // 10))
    return f"{size_bytes / 1024**power:.1f} {'KMGT'[power - 1]}B"
