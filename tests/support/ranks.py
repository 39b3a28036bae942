"""Runs functions on real gloo ranks, which talk over the loopback interface only."""

import datetime
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist


def on_ranks(world, cases, seconds=900):
    """`{name: [its result on each rank]}` for `{name: (function, *arguments)}`, all in one set of processes.

    A case that raises has a `Failure` for its result.
    """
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
        files = [Path(folder, str(rank)) for rank in range(world)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else {} for file in files]
    return {
        name: [own.get(name, Failure("The rank did not get this far.")) for own in results] for name in cases
    }


class Failure(str):
    __slots__ = ()


def succeeded(results):
    for result in results:
        assert not isinstance(result, Failure), result
    return results


def _main(rank, world, cases, folder):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "KINETO_LOG_LEVEL": "6"}
    os.environ["SHARED_FOLDER"] = folder
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=180)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, world_size=world, rank=rank)
    results = {}
    for name, (function, *arguments) in cases.items():
        torch.manual_seed(0)
        try:
            results[name] = function(*arguments)
        except Exception:
            results[name] = Failure(traceback.format_exc())
        Path(folder, str(rank)).write_bytes(pickle.dumps(results))
        dist.barrier()
    dist.destroy_process_group()


def from_first(make):
    """What `make()` returns on rank 0."""
    box = [Failure()]
    try:
        if dist.get_rank() == 0:
            box = [make()]
    finally:
        dist.broadcast_object_list(box)
    assert not isinstance(box[0], Failure), "It failed on rank 0."
    return box[0]
