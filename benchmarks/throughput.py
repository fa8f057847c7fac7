"""Compare training and beam search with eole's, at the same model size, pieces, batch and cores.

    python benchmarks/throughput.py MULTI30K_FOLDER      needs `eole` on the PATH

Each is tried in several settings. The best ones then take turns, and the medians count.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from hpcseq.config.compose import Composer
from hpcseq.runs import metrics
from hpcseq.runs.root import Root
from hpcseq.seq.cache import Cache
from hpcseq.seq.corpus import Corpus
from hpcseq.seq.schedule import Schedule

TOKENS, BEAM, CORES = 2048, 5, 2
TRIAL_STEPS, WARM_UP, STEPS = 100, 50, 250  # the best setting trains longer, to have a model
ROUNDS = 3
HPCSEQ = [sys.executable, "-m", "hpcseq"]
KEYS = ["data=multi30k", "model=transformer", f"train.batch_tokens={TOKENS}", "optim.lr=1e-3"]
KEYS += ["train.log_every=50", "train.valid_every=1000", "train.valid_bleu_lines=0", "train.beam=1"]
OUR_SETTINGS = [["resources.procs_per_node=2"], ["resources.cpus_per_proc=2"]]
PEER_SETTINGS = [
    {"compute_dtype": "fp32"},
    {"compute_dtype": "bf16"},
    {"compute_dtype": "bf16", "use_amp": False},
]
# What hpcseq sets for itself.
PEER_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def call(*command, **variables):
    """Run a command, and return its output and the seconds that it took."""
    began, env = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": str(CORES)} | variables
    if "run" in command:  # hpcseq sets it from the run's resources
        del env["OMP_NUM_THREADS"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr, time.perf_counter() - began


class Ours:
    def __init__(self, keys, corpus):
        self.keys, self.schedule = keys, Schedule(corpus.train, TOKENS, 1, seed=0)
        self.vocabulary = corpus.vocabulary

    def train(self, settings, steps):
        call(*HPCSEQ, "run", "--fresh", *self.keys, *settings, f"train.steps={steps}")
        self.run = max(Root.default().runs(), key=lambda run: run.identity.created)
        times = {row["step"]: row["time"] for row in metrics.read(self.run.metrics_file)}
        sub_batches = (self.schedule.at(step) for step in range(WARM_UP + 1, steps - WARM_UP + 1))
        return sum(sub_batch.pieces for [sub_batch] in sub_batches) / (
            times[steps - WARM_UP] - times[WARM_UP]
        )

    def translate(self, name):
        text, took_s = call(*HPCSEQ, "translate", self.run.id, f"{name}.en", f"--beam={BEAM}")
        return [(sum(map(len, self.vocabulary.encode(text.splitlines()))), took_s)]


class Peer:
    def __init__(self, model, corpus):
        self.model, self.vocabulary = model, corpus.vocabulary
        [train] = corpus.train
        self.write("train.source", train.source.text)
        self.write("train.target", train.target.text)
        Path("vocabulary").write_text("".join(f"p{n}\t1\n" for n in range(4, len(self.vocabulary))))

    def write(self, name, lines):
        """Write the lines already tokenised, so that eole spends no time on that."""
        rows = self.vocabulary.encode(list(lines))
        Path(name).write_text("".join(" ".join(f"p{n}" for n in row[:-1]) + "\n" for row in rows))

    def train(self, settings, steps):
        training = settings | {
            "model_path": "peer",
            "train_steps": steps - WARM_UP,
            "num_workers": 0,
            "batch_type": "tokens",
            "batch_size": TOKENS,
            "normalization": "tokens",
            "bucket_size": 29_000,
            "optim": "adamw",
            "adam_beta2": 0.98,
            "max_grad_norm": 1,
            "decay_method": "noam",
            "warmup_steps": 150,
            "learning_rate": 0.2,
            "dropout": [self.model["dropout"]],
            "attention_dropout": [0],
            "label_smoothing": 0.1,
            "param_init_method": "xavier_uniform",
            "self_attn_backend": "pytorch",
            "log_attention_entropy": False,
        }
        model = {
            "architecture": "transformer",
            "layers": self.model["encoder_layers"],
            "hidden_size": self.model["width"],
            "heads": self.model["heads"],
            "transformer_ff": self.model["feed_forward"],
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "embeddings": {"word_vec_size": self.model["width"]},
        }
        data = {"train": {"path_src": "train.source", "path_tgt": "train.target"}}
        whole = {"data": data, "src_vocab": "vocabulary", "share_vocab": True, "seed": 1}
        Path("peer.yaml").write_text(yaml.dump(whole | {"training": training, "model": model}))
        log, _ = call("eole", "train", "--config", "peer.yaml", **PEER_VARIABLES)
        rates = [float(rate) for rate in re.findall(r"/\s*(\d+) tok/s", log)][1:]
        return len(rates) / sum(1 / rate for rate in rates)

    def translate(self, name):
        self.write(f"{name}.source", Path(f"{name}.en").read_text().splitlines())
        words = ["eole", "predict", "--model_path", "peer", "--src", f"{name}.source"]
        words += ["--beam_size", str(BEAM), "--batch_type", "tokens", "--max_length_ratio", "2"]
        words += ["--self_attn_backend", "pytorch", "--output", "out"]
        found = []
        for dtype, tokens in [("fp32", "2048"), ("bf16", "512"), ("bf16", "2048")]:
            settings = ["--compute_dtype", dtype, "--batch_size", tokens]
            _, took_s = call(*words, *settings, **PEER_VARIABLES)
            rows = Path("out").read_text().splitlines()
            found.append((sum(len(row.split()) + 1 for row in rows), took_s))
        return found


def best_of(tool, all_settings):
    rates = [tool.train(settings, TRIAL_STEPS + WARM_UP) for settings in all_settings]
    for settings, rate in zip(all_settings, rates, strict=True):
        print(f"  {type(tool).__name__}, {settings}: {rate:,.0f} pieces/s", flush=True)
    return all_settings[rates.index(max(rates))]


def search_rate(tool):
    # The time for a single line is subtracted, since it is that of starting up.
    pairs = zip(tool.translate("all"), tool.translate("one"), strict=True)
    return max(pieces / (whole_s - start_s) for (pieces, whole_s), (_, start_s) in pairs)


def report(what, rounds):
    rate, peer_rate = map(statistics.median, zip(*rounds, strict=True))
    print(f"{what}: {rate:,.0f} pieces/s, eole {peer_rate:,.0f}, {rate / peer_rate:.2f} x")
    print("  each round:", *(f"{ours:,.0f}/{peer:,.0f}" for ours, peer in rounds), flush=True)


def main(folder):
    keys = [*KEYS, f"data.dir='{folder}'"]
    config = Composer().compose(keys)
    corpus = Corpus(config.data, Cache.under(config.root))
    [(source, _)] = corpus.test_texts.values()
    Path("all.en").write_text("".join(f"{line}\n" for line in source))
    Path("one.en").write_text(next(iter(source)))
    ours, peer = Ours(keys, corpus), Peer(config.model, corpus)
    tuned = [(ours, best_of(ours, OUR_SETTINGS)), (peer, best_of(peer, PEER_SETTINGS))]
    steps = STEPS + WARM_UP
    report("training", [[tool.train(best, steps) for tool, best in tuned] for _ in range(ROUNDS)])
    report("search", [[search_rate(ours), search_rate(peer)] for _ in range(ROUNDS)])


if __name__ == "__main__":
    data_folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["HPCSEQ_ROOT"] = f"{scratch}/runs"
        main(data_folder)
