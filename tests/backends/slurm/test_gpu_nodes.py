import pytest

from hpcseq.backends.local import machine
from hpcseq.backends.slurm import sbatch
from hpcseq.backends.slurm.commands import SlurmError
from hpcseq.backends.slurm.gpu_nodes import Node, Site
from hpcseq.config.schema import Resources


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("(null)", {}),
        ("gpu:4", {"": 4}),
        ("gpu:8(S:0-1)", {"": 8}),
        ("gpu:2080ti:4(S:0,2),shard:2080ti:32", {"2080ti": 4}),
        ("gpu:3090:2", {"3090": 2}),
        ("tmp:100G,gpu:a100:2(S:0),gpu:3g.40gb:4(S:1)", {"a100": 2, "3g.40gb": 4}),
    ],
)
def test_sinfos_gres_is_read(gres, gpus):
    assert Node.parse(f"64 {gres}") == (64, gpus)


@pytest.mark.parametrize(
    ("asked", "cpus"),
    [
        (Resources(gpus_per_node=1), 5),  # any node may be given
        (Resources(gpus_per_node=8), 12),
        (Resources(gpus_per_node=8, procs_per_node=2), 48),
        (Resources(gpus_per_node=1, gpu_type="a100"), 12),
        (Resources(gpus_per_node=1, gpu_type="h100"), 16),  # of 28
        (Resources(gpus_per_node=9), 1),
    ],
)
def test_a_rank_gets_its_gpus_share_of_the_poorest_node(asked, cpus):
    nodes = map(Node.parse, ["20 gpu:v100:4", "96 gpu:a100:8", "224 gpu:h100:8"])
    assert Site(list(nodes), has_cpu_default=False).cpu_share(asked) == cpus


@pytest.mark.parametrize(
    ("own", "has_default", "most_accepted", "cpus"),
    [
        ({}, False, 99, 12),
        ({}, False, 11, 11),
        ({}, False, 1, None),
        ({}, False, 0, 12),  # the nodes are drained
        ({}, True, 99, None),
        ({"cpus-per-gpu": 2}, False, 99, None),
    ],
)
def test_the_share_yields_to_the_user_and_the_site(
    monkeypatch, own, has_default, most_accepted, cpus
):
    def test_only(asked):
        if asked.get("cpus-per-task", 1) > most_accepted:
            raise SlurmError("Requested node configuration is not available")

    monkeypatch.setattr(sbatch, "test_only", test_only)
    monkeypatch.setattr(Site, "ask", lambda _: Site([Node.parse("96 gpu:8")], has_default))
    assert sbatch.with_cpu_share(own, Resources(gpus_per_node=8)).get("cpus-per-task") == cpus


@pytest.mark.parametrize(
    ("gpus", "asked", "cpus"),
    [
        (4, Resources(), 1),
        (4, Resources(gpus_per_node=1), 6),
        (4, Resources(gpus_per_node=4, procs_per_node=2), 12),
        (4, Resources(gpus_per_node=1, cpus_per_proc=1), 1),
        (0, Resources(gpus_per_node=1), 1),
    ],
)
def test_a_local_rank_gets_its_gpus_share_of_the_cores(monkeypatch, gpus, asked, cpus):
    monkeypatch.setattr(machine, "cores", lambda: 24)
    monkeypatch.setattr(machine, "gpus", lambda: list(map(str, range(gpus))))
    assert machine.fit(asked).cpus_per_proc == cpus


def test_gpu_ranks_get_the_sites_default_or_else_a_share(on_own_cluster):
    user = on_own_cluster("PartitionName=own Nodes=ALL DefCpuPerGPU=3")
    user.pretend_gpus(2)
    gpus = ["cluster=slurm", "resources.gpus_per_node=2"]
    command = ["--", "printenv", "OMP_NUM_THREADS", "SLURM_CPUS_ON_NODE"]
    runs = user.json("run", "--wait", "-m", *gpus, "cluster.partition=own,low", *command)
    assert [user("logs", run["id"]).stdout.split() for run in runs] == [["3", "6"], ["4", "8"]]
    assert "gpu_type=a100; its GPUs have no types" in user.refused(
        "run", *gpus, "resources.gpu_type=a100", *command
    )
