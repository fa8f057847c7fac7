import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hpcseq.backends.local import machine
from tests.harness import program, until


def started(runs):
    return [run for run in runs if Path(run["dir"], "paused-1").exists()]


def test_runs_wait_for_free_cores_even_across_submissions(user):
    whole_machine = f"resources.cpus_per_proc={machine.cores()}"
    script = 'mkdir busy && touch "$HPCSEQ_RUN_DIR/paused-1" && until [ -e go ]; do sleep .05; done'
    command = ["--", "sh", "-c", f"{script} && rmdir busy"]
    runs = user.json("run", "--detach", "-m", "seed=1,2", whole_machine, *command)
    runs.append(user.start("seed=3", *command))
    until(lambda: [run["state"] for run in user.json("status")] == ["running", "queued", "queued"])
    user.write("go", "")
    user("wait", "run")
    assert len(started(runs)) == 3


def test_each_gpu_goes_to_one_run_at_a_time(user):
    user.pretend_gpus(1)
    user.env["CUDA_VISIBLE_DEVICES"] = "GPU-7f"
    script = "mkdir $CUDA_VISIBLE_DEVICES && sleep 1 && rmdir GPU-7f"
    size = ["resources.gpus_per_node=1", "resources.cpus_per_proc=1"]
    runs = user.json("run", "-m", "seed=1,2", *size, "--", "sh", "-c", script)
    assert [run["state"] for run in runs] == ["completed"] * 2


def test_a_request_larger_than_the_machine_is_cut_with_a_notice(user):
    user.env["CUDA_VISIBLE_DEVICES"] = ""
    done = user("run", "resources.nodes=512", "resources.gpus_per_node=8", "--", "true")
    assert (
        f"from ranks=4096, GPUs=4096, cores a rank=1 to ranks={machine.cores()}, GPUs=0"
        in done.stderr
    )
    assert len(user.json("status")[0]["ranks"]) == machine.cores()


def test_a_queued_run_can_be_cancelled_without_its_sibling(user):
    sweep = ["-m", "seed=1,2", f"resources.cpus_per_proc={machine.cores()}"]
    first, second = user.json("run", "--detach", *sweep, *program("bare", "pause"))
    user.paused(first)
    user("cancel", second["id"])
    user.release(first)
    user("wait", "run", code=1)
    assert [run["state"] for run in user.json("status")] == ["completed", "cancelled"]
    assert started([second]) == []


def test_a_damaged_run_does_not_strand_the_rest_of_the_queue(user):
    sweep = ["-m", "seed=1,2,3,4", f"resources.cpus_per_proc={machine.cores()}"]
    runs = user.json(
        "run", "--detach", *sweep, "--", "sh", "-c", "until [ -e go ]; do sleep .1; done"
    )
    Path(runs[2]["dir"], "frozen.yaml").write_text("seed: x")
    user.write("go", "")
    user("wait", "run", code=1)
    states = [run["state"] for run in user.json("status")]
    assert states == ["completed", "completed", "failed", "completed"]
    assert "frozen.yaml" in user.refused("resume", runs[2]["id"])


def test_ctrl_c_cancels_the_whole_sweep(user):
    sweep = ["-m", "seed=1,2", f"resources.cpus_per_proc={machine.cores()}"]
    waiting = user.spawn("run", *sweep, *program("bare", "pause"))
    until(lambda: list(user.root.glob("*/paused-1")))
    waiting.send_signal(signal.SIGINT)
    assert "Traceback" not in waiting.communicate()[1]
    assert waiting.returncode == 1
    assert [run["state"] for run in user.json("status")] == ["cancelled"] * 2


def test_asking_again_attaches_reports_or_resumes_and_never_doubles(user):
    command = program("bare", "pause:attempt=1")
    with ThreadPoolExecutor() as pool:
        run, *others = pool.map(lambda _: user.start(*command), range(3))
    assert {other["id"] for other in others} == {run["id"]}
    user.paused(run)
    assert "is already running" in user("run", "--detach", *command).stderr
    user("cancel", run["id"])
    assert user.run(*command)["attempt"] == 2
    assert "is already completed" in user("run", "resources.nodes=2", *command).stderr
    assert [run["attempt"] for run in user.json("status")] == [2]


def test_an_amd_gpu_is_given_by_one_mask_alone(user):
    user.pretend_gpus(1)
    user.env |= {"ROCR_VISIBLE_DEVICES": "4,6", "HIP_VISIBLE_DEVICES": "1"}
    user.env.pop("CUDA_VISIBLE_DEVICES", None)
    masks = "echo $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES"
    run = user.run("resources.gpus_per_node=1", "--", "sh", "-c", masks)
    assert user("logs", run["id"]).stdout == "6\n"


def test_a_lock_folder_that_is_a_link_is_refused_before_anything_is_submitted(user):
    user.env["TMPDIR"] = str(user.home)
    (user.home / f"hpcseq-{os.getuid()}").symlink_to(user.home)
    assert "set TMPDIR" in user.refused("run", "--", "true")
    assert not user.root.exists()
