"""`hpcseq doctor`: check the nodes with a short job."""

from argparse import Namespace

from hpcseq.api import doctor
from hpcseq.api.errors import Interrupted
from hpcseq.display import explain, output

_LEVELS = {"ok": "ok", "warning": "warning", "failed": "FAILED"}


def main(args: Namespace) -> int:
    try:
        status, checks = doctor.check_nodes(args.overrides, args.config_dir)
    except Interrupted:
        return 1
    output.print_table([(check.host, _LEVELS[check.level], check.text) for check in checks])
    if status.state == "completed":
        return 0
    if not any(check.level == "failed" for check in checks):
        print(f"\n{explain.explanation(status, with_advice=False)}")
    print(f"\nThe all-reduce did not finish. The logs are in {status.run.dir}")
    return 1
