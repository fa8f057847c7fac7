def test_doctor_reports_each_node_after_a_real_all_reduce(slurm_user):
    lines = slurm_user(
        "doctor", "cluster=slurm", "resources.nodes=3", "resources.mem=9G"
    ).stdout.splitlines()
    for node in ("n1", "n2", "n3"):
        report = [line for line in lines if line.startswith(f"{node}  ok")]
        assert len(report) == 3
        assert "all-reduce of 3 gave the right sum" in report[-1]
        assert "1 CPU, OMP_NUM_THREADS=1, memory limit " in report[-1]
    assert slurm_user.json("status") == []


def test_doctor_fails_on_nodes_whose_gpus_torch_cannot_use(slurm_user):
    words = ["cluster=slurm", "resources.nodes=2", "resources.gpus_per_node=1"]
    lines = slurm_user("doctor", *words, code=1).stdout.splitlines()
    assert len({line[:2] for line in lines if "FAILED" in line and "GPUs" in line}) == 2
