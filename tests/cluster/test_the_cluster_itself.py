"""The other tests here prove nothing unless the cluster's faults are real."""

import os
import subprocess

import pytest

from tests.harness import REPOSITORY, until

STORAGES = [
    "fuse",
    pytest.param("nfs3", marks=pytest.mark.guest),
    pytest.param("nfs4.2", marks=pytest.mark.guest),
]


def reaches(user, host, other):
    knock = f"timeout 1 bash -c ': </dev/tcp/{other}/6818' && echo yes || true"  # slurmd's port
    return user.shell("sh", "-c", knock, host=host) == "yes"


@pytest.mark.parametrize("storage", STORAGES)
def test_a_host_remembers_an_absent_name_and_waits_for_a_stalled_server(on_hosts, storage):
    user = on_hosts("--storage", storage)
    look = ["sh", "-c", "test -e new && echo there || echo absent"]
    assert user.shell(*look, host="n1") == "absent"
    user.shell("touch", "new", host="n2")
    assert [user.shell(*look, host=host) for host in ("n1", "n3")] == ["absent", "there"]

    user.cluster("stall", "n1")
    writer = user.spawn(program=["touch", "late"], host="n1")
    with pytest.raises(subprocess.TimeoutExpired):
        writer.wait(2)
    user.cluster("unstall", "n1")
    assert writer.communicate() == ("", "")
    assert (user.home / "late").exists()


def test_a_cut_stops_only_the_packets_that_it_names(on_hosts):
    user = on_hosts()
    user.cluster("cut", "n1", "n2")
    assert (reaches(user, "n1", "n2"), reaches(user, "n1", "n3")) == (False, True)
    user.cluster("heal", "n1", "n2")
    user.cluster("cut", "n3")
    assert (reaches(user, "n1", "n2"), reaches(user, "n1", "n3")) == (True, False)
    user.cluster("heal", "n3")
    until(lambda: reaches(user, "n1", "n3"))


def test_a_node_has_its_own_files_and_processes_and_loses_them_with_its_power(on_hosts):
    user = on_hosts()
    user.shell(
        "sh", "-c", "touch /tmp/own /dev/shm/own; tail -f /tmp/own >/dev/null 2>&1 &", host="n1"
    )
    look = ["sh", "-c", "ls -d /tmp/own /dev/shm/own; ps -C tail -o comm= || true"]
    assert user.shell(*look, host="n1").split() == ["/dev/shm/own", "/tmp/own", "tail"]
    assert user.shell(*look, host="n2") == ""
    user.cluster("power-off", "n1")
    assert user.processes() == []
    user.cluster("power-on", "n1")
    assert user.shell("srun", "-w", "n1", *look) == ""


def test_a_failed_download_says_so_and_leaves_nothing(user):
    downloads, mirror = user.home / "downloads", user.write("mirror/empty", "").parent
    env = os.environ | {"HPCSEQ_DOWNLOADS": str(downloads), "DEBIAN_MIRROR": mirror.as_uri()}
    fetching = [REPOSITORY / "slurm/fetch", "image"]
    done = subprocess.run(fetching, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "the download failed" in done.stderr
    assert [path.name for path in downloads.iterdir()] == ["image.lock"]
