"""Runs functions on real gloo ranks, which talk over the loopback interface only."""

import datetime
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

_FAILED = "It failed on rank 0."


def run_on_ranks(world, cases, seconds=900):
    """Run each of `{name: (function, *arguments)}` in one set of processes; fail with all that went wrong."""
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("spawn")
        processes = [
            context.Process(target=_main, args=(rank, world, cases, folder)) for rank in range(world)
        ]
        deadline = time.monotonic() + seconds
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        failures = [file.read_text() for file in sorted(Path(folder).glob("failure-*"))]
    assert not failures, "\n".join(failures)
    assert [process.exitcode for process in processes] == [0] * world


def _main(rank, world, cases, folder):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "KINETO_LOG_LEVEL": "6"}
    os.environ["SHARED_FOLDER"] = folder
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=180)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, world_size=world, rank=rank)
    for number, (name, (function, *arguments)) in enumerate(cases.items()):
        torch.manual_seed(0)
        try:
            function(*arguments)
        except BaseException:  # pytest's own failures are no `Exception`
            Path(folder, f"failure-{number}-{rank}").write_text(
                f"{name}, rank {rank}: {traceback.format_exc()}"
            )
        dist.barrier()
    dist.destroy_process_group()


def from_first(make):
    """What `make()` returns on rank 0."""
    box = [_FAILED]
    try:
        if dist.get_rank() == 0:
            box = [make()]
    finally:
        dist.broadcast_object_list(box)
    assert not isinstance(box[0], str), box[0]
    return box[0]


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def torchrun(*arguments):
    local = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "torch.distributed.run", *local, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
