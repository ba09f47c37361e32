"""The command line on two gloo processes, over loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

from lab_tools import blobs_file, final_x, obo_command, obo_process, summary_of, table_of, wait_for

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    # Below the range from which the system numbers connections, which could take it meanwhile.
    for port in range(20_000 + os.getpid() % 10_000, 32_000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return str(port)
    raise AssertionError("No port is free.")


@pytest.fixture
def two_ranks():
    started = []

    def start(*arguments):
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        started.extend(obo_process(*arguments, RANK=rank, **shared, **LOOPBACK) for rank in "01")
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def outputs(processes, status=0):
    printed = [process.communicate(timeout=600)[0] for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), printed
    return printed


def test_a_shared_run_follows_one_process_and_survives_a_killed_rank(tmp_path, two_ranks):
    # The batch of 15 is split unevenly, and the window makes each rank's state its own.
    options = ["run", "hyper-cleaning", "--data", blobs_file(tmp_path), "--rounds", 60]
    options += ["-a", "wobo-sl", "--set", "window=2", "--set", "checkpoint_every=5"]
    options += ["--set", "outer_lr=20"]
    alone, whole, killed = (tmp_path / name for name in ("alone", "whole", "killed"))
    obo_command(*options, "--out", alone)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "obo_lab"]
    printed = subprocess.run(
        [*torchrun, *map(str, options), "--out", whole],
        env=os.environ | LOOPBACK,
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    assert printed.stdout.count("Files:") == 1
    assert final_x(alone).abs().max() > 0.1
    torch.testing.assert_close(final_x(whole), final_x(alone), rtol=0, atol=1e-5)

    leader, other = two_ranks(*options, "--out", killed)
    wait_for(killed / "checkpoint.pt", leader)
    other.kill()
    (complaint,) = outputs([leader], status=1)
    assert "Error: Rank 0 lost contact" in complaint
    assert "Traceback" not in complaint
    assert "same number of ranks" in obo_command(*options, "--out", killed, "--resume", status=1)
    outputs(two_ranks(*options, "--out", killed, "--resume"))
    assert final_x(killed).equal(final_x(whole))
    assert table_of(killed / "metrics.csv") == table_of(whole / "metrics.csv")


def test_a_rank_that_hangs_is_given_up_at_the_time_out(tmp_path, two_ranks):
    options = ["run", "hyper-cleaning", "--data", blobs_file(tmp_path), "--rounds", 10**6]
    leader, other = two_ranks(*options, "--timeout", 15, "--out", tmp_path / "run")
    wait_for(tmp_path / "run" / "checkpoint.pt", leader)
    other.send_signal(signal.SIGSTOP)
    (complaint,) = outputs([leader], status=1)
    assert "Error: Rank 0 lost contact" in complaint
    assert "Traceback" not in complaint
    assert final_x(tmp_path / "run").any()


def test_a_comparison_is_dealt_out(tmp_path, two_ranks):
    options = ["compare", "hyper-cleaning", "--data", blobs_file(tmp_path), "--rounds", 5]
    options += ["-a", "fsobo", "--seeds", 3]
    leader, other = outputs(two_ranks(*options, "--out", tmp_path / "shared"))
    assert "3/3" in leader
    assert "3/3" not in other
    obo_command(*options, "--out", tmp_path / "alone")
    shared, alone = (
        [(run["seed"], run["regret"]) for run in summary_of(tmp_path / name)["fsobo"]]
        for name in ("shared", "alone")
    )
    assert [seed for seed, _ in shared] == [0, 1, 2]
    assert [r for _, r in shared] == pytest.approx([r for _, r in alone], rel=1e-4)
