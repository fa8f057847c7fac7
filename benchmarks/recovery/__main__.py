"""Measure what a killed rank costs under hpcseq, torchrun and NVIDIA's ft_launcher.

    python benchmarks/recovery [--size 200MB] [--parallel ddp] [--storage local] [--only hpcseq]
    python benchmarks/recovery --load idle busy [--plot docs/recovery.svg]

The first goes through the sizes, and derives goodput. The second measures the small model's goodput
under a fault every 20 s, and ft_launcher takes part if it is on the PATH.
"""

import argparse
from pathlib import Path

import matrix
import timed
from launchers import LAUNCHERS
from lifetime import exit_when_interrupted


def positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--kills", type=positive(int), help="for each job: 3, or 5 with --load or --plot")
    add("--seed", type=int, default=0)
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--only", nargs="+", choices=LAUNCHERS)

    add = parser.add_argument_group("the sizes").add_argument
    sizes = [
        add("--size", nargs="+", choices=matrix.SIZES_MB, default=list(matrix.SIZES_MB)),
        add("--parallel", nargs="+", choices=["ddp", "fsdp"], default=["ddp", "fsdp"]),
        add("--storage", nargs="+", choices=["local", "slow"], default=["local", "slow"]),
        add("--rounds", type=positive(int), default=1, help="jobs of each launcher, in turns"),
        add("--bandwidth", type=positive(float), default=250, help="of slow storage, in MB/s"),
        add("--latency", type=positive(float), default=1, help="of slow storage, in ms"),
        add("--fault-every", type=positive(float), default=600, help="in seconds, for goodput"),
    ]
    add = parser.add_argument_group("the small model's measured goodput").add_argument
    add("--load", nargs="+", choices=["idle", "busy"])
    add("--plot", type=Path, help="draw the first load's runs into this SVG file")

    args = parser.parse_args()
    exit_when_interrupted()
    if args.load or args.plot:
        for option in sizes:
            if getattr(args, option.dest) != option.default:
                parser.error(f"{option.option_strings[0]} does not go with --load or --plot")
        args.only = args.only or LAUNCHERS
        timed.run(args)
    else:
        args.only = args.only or ["hpcseq", "torchrun"]
        matrix.run(args)


main()
