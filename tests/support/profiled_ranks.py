"""One rank of the distributed profiler's test: `python profiled_ranks.py RANK FOLDER`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchtailor as tt
from support.allocator import storage_bytes, transient_peak

WIDTH, LAYERS, TRIES = 256, 6, 50


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def sharded(mesh):
    model = layers()
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(mesh):
    styles = {str(index): RowwiseParallel() if index % 2 else ColwiseParallel() for index in range(LAYERS)}
    return parallelize_module(layers(), mesh, styles)


def profiled_peak(model, step):
    with tt.Profiler(model) as profiler:
        step()
    return profiler.profile.memory.peak


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    models = {
        "ddp": nn.parallel.DistributedDataParallel(layers()),
        "fsdp": sharded(mesh),
        "tensor": tensor_parallel(mesh),
    }
    for name, model in models.items():
        x = torch.ones(4 if name == "tensor" else 4 + 4 * rank, WIDTH)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

        def step(model=model, x=x, optimizer=optimizer):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        with tt.Profiler(model, first_step=1) as profiler:
            for _ in range(3):
                step()
                profiler.step()
        profiler.report()
        profiler.profile.save(folder / f"{name}-{rank}.json")
        if name == "fsdp":
            resident = storage_bytes([x, *(p.to_local() for p in model.parameters())])
            # gloo's own thread may let go of a tensor late, which only ever raises a step's peak.
            real = resident + min(transient_peak(step) for _ in range(TRIES))
            profiled = min(profiled_peak(model, step) for _ in range(TRIES))
            (folder / f"peaks-{rank}").write_text(f"{profiled} {real}")
            before = [p.to_local().clone() for p in model.parameters()]
            tt.measure(model, x, repeat=1)
            tt.measure(model, x, train=True, optimizer="adamw", repeat=1).save(
                folder / f"measured-{rank}.json"
            )
            assert all(map(torch.equal, before, (p.to_local() for p in model.parameters())))
            step()
    if rank == 0:
        with tt.Profiler(alone := layers()) as profiler:
            alone(x)
        profiler.profile.save(folder / "alone-0.json")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
