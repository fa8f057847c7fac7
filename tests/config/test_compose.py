from pathlib import Path

import pytest

from hpcseq.config import frozen, sweep
from hpcseq.config.compose import Composer
from hpcseq.config.schema import FATAL_CAUSES
from hpcseq.errors import UsageError
from tests.harness import REPOSITORY


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HPCSEQ_ROOT", raising=False)


def requests(*lines, command=()):
    return sweep.requests(lines, command, Composer(), multirun=True)


def run_id(*lines, command=()):
    [request] = requests(*lines, command=command)
    return request.id


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


@pytest.mark.parametrize(
    "text",
    ["args:\n  # lr: 1", "restart:\nmodel:\nhydra:\ndefaults:", "cluster:\n  env:\n  setup:"],
)
def test_a_section_with_nothing_under_it_changes_nothing(text):
    write("conf/experiment/blank.yaml", text.encode())
    assert Composer().compose(["experiment=blank"]) == Composer().compose([])


def test_a_blank_value_is_null():
    write("conf/experiment/blank.yaml", b"args:\n  resume:\n  model:")
    assert Composer().compose(["experiment=blank"]).args == {"resume": None, "model": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("args: &a {x: *a}", "holds itself"),
        (r'args: {x: ["\ud800"]}', "args.x's text .* is not valid text"),
        (r'cluster: {env: {A: "a\0b"}}', "null character"),
        (r'root: "a\0b"', "null character"),
        ("root: ~nobody-at-all/runs", "no user's home"),
        ("hydra: null", "gives hydra a value"),
        ("model: null", "override .model"),
        ("model: lstm", "override .model"),
    ],
)
def test_odd_files_are_refused(text, message):
    write("conf/experiment/odd.yaml", text.encode())
    with pytest.raises(UsageError, match=message):
        requests("experiment=odd")


@pytest.mark.parametrize("file", sorted(REPOSITORY.glob("conf/*/*.yaml")), ids=lambda f: f.stem)
def test_every_packaged_option_composes(file):
    assert Composer().compose([f"{file.parent.name}={file.stem}"]).root == str(Path.cwd() / "runs")


@pytest.mark.parametrize(
    "file", sorted(REPOSITORY.glob("slurm/sites/cluster/*")), ids=lambda f: f.stem
)
def test_every_example_site_composes(file):
    assert Composer(file.parents[1]).compose([f"cluster={file.stem}"]).cluster.kind == "slurm"


def test_a_users_own_hydra_app_in_conf_does_not_get_in_the_way():
    write("conf/config.yaml", b"defaults: [db: mysql]\n")
    write("conf/cluster/site.yaml", b"defaults: [slurm]\npartition: gpu\n")
    assert Composer().compose(["cluster=site"]).cluster.options == {"partition": "gpu"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_mean_what_their_authors_meant(encoding):
    lines = ["# @package _global_", "resources: {time: 12:00:00}", "cluster: {account: 0123}"]
    lines += ["restart: {on: [exit]}", "args: {lang: no, lr: 1e-3, n: 1_000, flag: true, none: }"]
    write("conf/experiment/mine.yaml", "\r\n".join(lines).encode(encoding))
    config = Composer().compose(["experiment=mine"])
    assert (config.resources.time_limit_min, config.cluster.account) == (720, "0123")
    assert config.restart.on == ["exit"]
    assert config.args == {"lang": "no", "lr": 0.001, "n": 1000, "flag": True, "none": None}


@pytest.mark.parametrize("text", ["0123", "2024_01", "1.10", "12e3", "no"])
def test_text_that_looks_like_a_number_stays_as_it_was_typed(text):
    write("conf/cluster/site.yaml", f"account: {text}\nsbatch: {{comment: {text}}}".encode())
    write("conf/experiment/mine.yaml", f"name: {text}\ncluster: {{prefix: [{text}]}}".encode())
    keys = ("name", "cluster.account", "cluster.sbatch.comment")
    typed = [*(f"{key}={text}" for key in keys), f"cluster.prefix=[{text}]"]
    for lines in (["cluster=site", "experiment=mine"], typed):
        config = Composer().compose(lines)
        assert config.cluster.options == {"account": text, "comment": text}
        assert (config.name, config.cluster.prefix) == (text, [text])
    swept = requests(f"cluster.account=a,{text}")
    assert [each.config.cluster.account for each in swept] == ["a", text]


def test_an_escaped_comma_stays_in_a_text():
    assert requests(r"cluster.env.CARDS=0\,1")[0].config.cluster.env == {"CARDS": "0,1"}


def test_times_sizes_rates_and_languages_can_be_typed_plainly():
    lines = ["resources.time=12:00:00", "resources.mem=64GB", "optim.lr=1e-3", "data.pairs=[no-en]"]
    file = "resources: {time: 12:00:00, mem: 64GB}\noptim: {lr: 1e-3}\ndata: {pairs: [no-en]}"
    write("conf/experiment/mine.yaml", file.encode())
    config = Composer().compose(lines)
    assert config == Composer().compose(["experiment=mine"])
    assert (config.resources.time_limit_min, config.resources.mem_mb) == (720, 65_536)
    assert (config.optim.lr, config.data.directions) == (0.001, [("no", "en")])


@pytest.mark.filterwarnings("error")
def test_a_yml_file_is_read_and_listed():
    write("conf/cluster/site.yml", b"partition: gpu")
    assert Composer().compose(["cluster=site"]).cluster.partition == "gpu"
    assert "site" in Composer().options("cluster")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("resorces.nodes=2", "did you mean resources?"),
        ("+resources.node=2", "did you mean resources.nodes?"),
        ("++trian.steps=2", "did you mean train.steps?"),
        ("model.widht=2", "did you mean model.width?"),
        ("steps=2", "did you mean train.steps?"),
        ("model=transfomer", "did you mean transformer?"),
        ("resources.nodes=1.5", "resources.nodes"),
        ("resources.nodes=0", "set it to 1 or more"),
        ("resources.cpus_per_proc=0", "set it to 1 or more"),
        ("resources.cpus_per_proc=null,1", "give the same id"),
        ("resources.gpu_type=a100", "set resources.gpus_per_node"),
        ("resources.gpu_type=a100:4", "give its name alone"),
        ("resources=gpu resources.gpu_type=a100 cluster.sbatch.gres=gpu:1", "both say which GPUs"),
        ("resources=gpu cluster.sbatch.cpus-per-gpu=2", "set the other to null"),
        ("resources.time=soon", "not a duration"),
        ("resources.mem=lots", "not a size"),
        ("restart.max_mem=128", "has no unit"),
        ("resources=3", "choose from default, gpu"),
        ("restart=false", "choose from always, default, never"),
        ("restart.on=[exeption]", "did you mean exception?"),
        ("restart.on=exception", "restart.on is a list"),
        ("optim.learning_rate=1", "optim has schedule, lr"),
        ("hydra.run.dir=x", "no effect"),
        ("restart.stop_signal=SIGNOPE", "not a signal"),
        ("restart.warn_before=2h", "leaves nothing"),
        ("resources.min_time=2m restart.warn_before=2m", "nothing of resources.min_time=2m"),
        ("resources.min_time=2h", "at most resources.time=1h"),
        ("resources.min_time=5m cluster.sbatch.time_min=9", "set one"),
        ("resources.min_time=0", "must be above 0"),
        ("resources.min_time=soon", "resources.min_time='soon' is not a duration"),
        ("cluster=slurm resources.min_time=5m restart=never", "leave one of them out"),
        ("resources.spare_nodes=-1", "set it to 0 or more"),
        ("resources.spare_nodes=99999", "16384 ranks at most"),
        ("cluster=slurm resources.spare_nodes=1", "two nodes or more"),
        ("cluster=slurm resources.nodes=2 resources.spare_nodes=1 restart=never", "stay idle"),
        (
            "cluster=slurm resources.nodes=2 resources.spare_nodes=1 cluster.sbatch.batch=big",
            "the job's first node",
        ),
        ("cluster.partition=[[a]]", "takes names"),
        ("cluster.pack=null", "cannot be null"),
        ("cluster.pack=0", "set it to 1 or more"),
        ("cluster.pack=1000", "256 at most"),
        ("cluster.max_jobs=0", "set it to 1 or more"),
        ("checkpoint.every=0", "set it to 1 or more"),
        ("model.heads=7", "does not divide"),
        ("cluster.sbatch.nodes=2", "use resources.nodes"),
        ("cluster.sbatch.clusters=other", "export SLURM_CLUSTERS"),
        ("cluster.interface='ib0,ib1'", "one network interface"),
        ("cluster.interface=10.0.0.1", "one network interface"),
        ("cluster.partition='a\nb'", "one line of text"),
        ("name=${nowhere}", "nowhere"),
        ("args.größe=1", "is not a key"),
        ("root='a%j'", "read as patterns"),
        ("seed=range(0,1000000000)", "more than 100,000 runs"),
        ("optim.lr=range(1,0)", "lists no values"),
    ],
)
def test_a_mistake_is_named_with_its_fix(line, message):
    with pytest.raises(UsageError) as caught:
        requests(*line.split(" "))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"partiton: gpu\n", "did you mean cluster.partition?"),
        (b"partition: [gpu\n", "site.yaml is not valid YAML"),
        (b"partition: a\npartition: b\n", "partition twice"),
        (b"partition:gpu\n", "`key: value`"),
        (b"account: m\xfcller\n", "save it as UTF-8"),
    ],
)
def test_a_mistake_in_a_file_is_named(content, message):
    write("conf/cluster/site.yaml", content)
    with pytest.raises(UsageError, match=message):
        requests("cluster=site")


def test_the_id_follows_what_decides_the_result_and_nothing_else():
    placement = ["cluster=slurm", "resources.nodes=4", "restart.in_place=0", "checkpoint.every=9"]
    assert run_id() == run_id(*placement) == run_id("seed=0", "root=elsewhere")
    others = [run_id(line) for line in ("seed=1", "optim.lr=0.5", "model.heads=1", "args.x=1")]
    assert len({run_id(), run_id(command=["a"]), run_id(command=["b"]), *others}) == 7


def test_runs_that_differ_in_any_swept_key_are_different_runs():
    for nodes in (1, 2):
        write(f"conf/experiment/on{nodes}.yaml", f"resources: {{nodes: {nodes}}}".encode())
    assert [request.config.resources.nodes for request in requests("+experiment=on1,on2")] == [1, 2]
    assert len(requests("resources.nodes=1,2", "cluster=local,slurm")) == 4
    assert [request.id for request in requests("seed=1,2,1")] == [
        run_id("seed=1"),
        run_id("seed=2"),
    ]


def test_a_command_gets_config_values_and_keeps_the_shells_variables():
    [request] = requests("args.lr=3e-4", "seed=7", command=["--lr=${args.lr}", "${seed} ${RANK}"])
    assert request.command == ["--lr=0.0003", "7 ${RANK}"]
    with pytest.raises(UsageError, match=r"set it with args\.lr=VALUE"):
        requests(command=["${args.lr}"])


def test_a_frozen_config_reads_back_the_same(tmp_path):
    config = Composer().compose([r"args.text='\${x}'", "args.t='12:00:00'", "checkpoint.every=10"])
    (tmp_path / "config.yaml").write_text(frozen.dump(config))
    assert frozen.load(tmp_path / "config.yaml") == config
    assert config.args["text"] == "${x}"


def test_restart_always_lists_every_cause_that_would_fail_a_run():
    [request] = requests("restart=always")
    assert sorted(request.config.restart.on) == sorted(FATAL_CAUSES)
