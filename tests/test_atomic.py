import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ainode.atomic import atomic_write


@pytest.fixture
def file(tmp_path):
    (tmp_path / "result.csv").write_text("old")
    return tmp_path / "result.csv"


def write(path, text="new"):
    with atomic_write(path) as draft:
        draft.write_text(text)


@pytest.mark.parametrize(("disposable", "num_syncs"), [(False, 2), (True, 0)])
def test_a_disposable_file_does_not_wait_for_the_disk(file, monkeypatch, disposable, num_syncs):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    with atomic_write(file, disposable=disposable) as draft:
        draft.write_text("new")
    assert (file.read_text(), len(synced)) == ("new", num_syncs)


def test_a_disposable_file_is_never_written_in_place(file, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    with atomic_write(file, disposable=True) as draft:
        assert draft != file


def test_the_old_contents_stay_until_the_block_ends(file):
    with atomic_write(file) as draft:
        draft.write_text("new")
        assert (file.read_text(), draft.suffix) == ("old", ".csv")
    assert file.read_text() == "new"
    assert list(file.parent.iterdir()) == [file]


def test_a_failure_keeps_the_old_file_and_leaves_no_draft(file):
    with pytest.raises(UnicodeError):
        write(file, "half \ud800")
    assert file.read_text() == "old"
    assert list(file.parent.iterdir()) == [file]


def test_an_old_file_keeps_its_mode_and_a_new_one_gets_the_usual_mode(file, tmp_path):
    usual = file.stat().st_mode
    file.chmod(0o640)
    write(file)
    write(tmp_path / "new.csv")
    assert stat.S_IMODE(file.stat().st_mode) == 0o640
    assert (tmp_path / "new.csv").stat().st_mode == usual


@pytest.mark.parametrize("name", ["result.csv", "not-there-yet"])
def test_a_symbolic_link_is_followed(file, tmp_path, name):
    link = tmp_path / "link.csv"
    link.symlink_to(name)
    write(link)
    assert link.is_symlink()
    assert (tmp_path / name).read_text() == "new"


def test_a_pipe_is_written_in_place(tmp_path):
    pipe = tmp_path / "pipe.csv"
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as threads:
        received = threads.submit(pipe.read_text)
        write(pipe)
        assert received.result(10) == "new"
    assert pipe.is_fifo()


@pytest.mark.skipif(os.geteuid() == 0, reason="Permissions do not bind root.")
def test_a_read_only_file_is_refused_and_a_read_only_folder_is_no_obstacle(file):
    file.chmod(0o444)
    with pytest.raises(PermissionError):
        write(file)
    file.chmod(0o644)
    file.parent.chmod(0o555)
    try:
        write(file)
    finally:
        file.parent.chmod(0o755)
    assert file.read_text() == "new"


def test_a_mounted_file_is_written_in_place(file, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(Path, "replace", refuse)  # Mounting a file takes root.
    write(file)
    assert file.read_text() == "new"
    assert list(file.parent.iterdir()) == [file]
