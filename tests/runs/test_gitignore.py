import pytest

from hpcseq.runs.root import Root


def untracked(user):
    user.shell("git", "init", "-q")
    return set(user.shell("git", "ls-files", "--others", "--exclude-standard").split())


def test_git_sees_nothing_of_a_root_but_what_the_user_puts_there(user):
    user.write("job.sh", "")
    user.run("--", "sh", "job.sh")
    user.write("runs/notes.md", "")
    assert untracked(user) == {"job.sh", "runs/notes.md"}


@pytest.mark.parametrize("own", ["train.py", "results-2026010112/table.csv", ".cache/mine"])
def test_a_folder_of_the_users_hides_none_of_their_files(user, own):
    for name in ("README", own, ".jobs/a/runs.json"):
        user.write(name, "")
    Root(user.home).write_gitignore()
    assert untracked(user) == {".gitignore", "README", own}


def test_the_users_own_gitignore_is_left_alone(user):
    file = user.write(".gitignore", "*.log\n")
    Root(user.home).write_gitignore()
    assert file.read_text() == "*.log\n"
