from hpcseq.ipc.heartbeat import Heartbeat


def test_a_rank_opens_the_shorter_page_of_an_older_keeper(tmp_path):
    (tmp_path / "pulse").write_bytes(b"\0\1" + bytes(1022))
    heartbeat = Heartbeat.open(tmp_path / "pulse")
    heartbeat.save_s = 2
    assert (heartbeat.stop, Heartbeat.open(tmp_path / "pulse").save_s) == (True, 2)
