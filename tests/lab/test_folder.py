"""Run folders of earlier formats, and on a disk that fills."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

import obo_framework as obo
from lab_tools import final_x, obo_command, summary_of
from obo_lab.ranks import Ranks

FORMAT_1 = Path(__file__).parents[1] / "fixtures/run-format-1"


def test_a_folder_of_format_1_resumes_and_is_checked_by_its_own_checksum(tmp_path):
    out = shutil.copytree(FORMAT_1, tmp_path / "run")
    obo_command("run", "--resume", "--out", out)
    assert summary_of(out)["rounds"] == 6
    assert torch.equal(final_x(out), final_x(FORMAT_1))
    saved = torch.load(out / "checkpoint.pt")
    torch.save(saved | {"data": saved["data"] + 1}, out / "checkpoint.pt")
    assert "data is not what" in obo_command("run", "--resume", "--out", out, status=1)


@pytest.mark.parametrize(("writes", "name"), [(4, "metrics.csv"), (6, "checkpoint.pt")])
def test_a_full_disk_is_named_and_the_run_can_go_on(tmp_path, monkeypatch, writes, name):
    left, out = iter(range(writes)), tmp_path / "run"

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        said = obo_command("run", "synthetic", "--rounds", 20, "--out", out, status=1)
    assert all(text in "".join(said.split()) for text in (str(out / name), "--resume", "Nospace"))
    obo_command("run", "--resume", "--out", out)
    assert summary_of(out)["rounds"] == 20


def test_ranks_do_not_share_a_gpu(monkeypatch):
    ranks = Ranks()
    ranks.size = 4
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    ranks.check_device("cpu")
    with pytest.raises(obo.OptionError, match="4 ranks needs a GPU of its own, and there are 2"):
        ranks.check_device("cuda")
