import pytest

from hpcseq.worker import probe

V2, V1 = "0::/job/step/task", "4:memory:/job/step\n2:cpu,cpuacct:/"
PER_CPU = {"SLURM_MEM_PER_CPU": "512", "SLURM_CPUS_ON_NODE": "6"}


@pytest.mark.parametrize(
    ("cgroup", "files", "env", "text"),
    [
        (V2, {"job/memory.max": 2**33, "job/step/memory.max": 2**32}, PER_CPU, "4.0 GB"),
        (V2, {"job/memory.max": 2**33, "job/step/task/memory.max": "max"}, {}, "8.0 GB"),
        (V1, {"memory/job/memory.limit_in_bytes": 2**31}, {}, "2.0 GB for the node (cgroup)"),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096}, {}, "no memory limit"),
        (V2, {}, PER_CPU, "3.0 GB for the node (Slurm)"),
        (V2, {}, {"SLURM_MEM_PER_NODE": "1024"}, "1.0 GB"),
    ],
)
def test_the_memory_limit_is_the_cgroups_or_else_slurms(tmp_path, cgroup, files, env, text):
    tree = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (tree | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert text in probe.describe_memory(env, tmp_path)


def test_a_rank_that_is_pinned_to_fewer_cpus_than_it_was_given_says_so():
    env = {"SLURM_CPUS_PER_TASK": "8", "OMP_NUM_THREADS": "8"}
    assert probe.describe_cpus(env, usable=64) == "8 CPUs, OMP_NUM_THREADS=8"
    assert probe.describe_cpus(env, usable=1) == "8 CPUs (1 usable), OMP_NUM_THREADS=8"
