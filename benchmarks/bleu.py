"""Train the Multi30k recipes, and print each one's BLEU and time.

    python benchmarks/bleu.py MULTI30K_FOLDER RECIPE [OVERRIDE...]

RECIPE is transformer, conv, lstm, multilingual, levenshtein or unsupervised.
"""

import sys
import time
from pathlib import Path

from sacrebleu.metrics.bleu import BLEU

import hpcseq
from hpcseq.runs.root import Root
from hpcseq.seq.files import read_lines


def disjoint_halves(source):
    """Write a corpus in which no training line has its translation, and return its folder."""
    folder = Root.default().cache_dir / "multi30k-halves"
    folder.mkdir(parents=True, exist_ok=True)
    for half, language in enumerate(("en", "de")):
        for split in ("train", "val", "test_2016_flickr"):
            lines = list(read_lines(source / f"{split}.{language}.gz"))
            lines = lines[half::2] if split == "train" else lines
            (folder / f"{split}.{language}").write_text("".join(f"{line}\n" for line in lines))
    return folder


def main(source, recipe, *overrides):
    folder = Path(source).resolve()
    if recipe == "unsupervised":
        folder = disjoint_halves(folder)
        en, de = (list(read_lines(folder / f"test_2016_flickr.{each}")) for each in ("en", "de"))
        for pair, lines, references in [("en-de", en, de), ("de-en", de, en)]:
            print(
                f"copying the source, {pair}: {BLEU().corpus_score(lines, [references]).score:.1f}"
            )
    name = "multi30k" if recipe == "transformer" else f"multi30k_{recipe}"
    began = time.monotonic()
    [run] = hpcseq.submit(f"experiment={name}", f"data.dir='{folder}'", *overrides, fresh=True)
    if run.wait() != "completed":
        sys.exit(f"see `hpcseq why {run.id}`")
    scores = (f"{key} {value:.1f}" for key, value in run.metrics.items() if key.startswith("bleu"))
    print(f"{run.id}: {', '.join(scores)}, in {(time.monotonic() - began) / 60:.1f} minutes")


main(*sys.argv[1:])
