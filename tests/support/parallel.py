"""Jobs as people wrap them by hand, and the real peak of one of their ranks."""

import contextlib
import itertools

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from support.allocator import allocations, default_loss, storage_bytes, tensors_of
from support.ranks import from_all

_MOST_TRIES = 20
_BLOCKS = ("DecoderLayer", "GPT2Block", "ViTEmbeddings", "ViTLayer", "BasicBlock")


def llama(layers=3, width=256, heads=4, **settings):
    import transformers

    sizes = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "vocab_size": 1024,
        "num_hidden_layers": layers,
    }
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads, "use_cache": False}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | settings))


def tokens(rows=2, length=64):
    ids = torch.randint(1000, (rows, length), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "labels": ids}


def by_hand(model, parallel, autocast=None, **ddp_options):
    """Wrap a model as torch's tutorials do. Tensor parallelism takes a Llama."""
    degrees = {name: int(size) for name, size in (part.split("=") for part in parallel.split(","))}
    if degrees.keys() == {"ddp"}:
        model = DistributedDataParallel(model, **ddp_options)
        if dist.get_backend() == "fake":  # whose futures are empty
            model.register_comm_hook(None, noop_hook)
        return model
    mesh = init_device_mesh("cpu", tuple(degrees.values()), mesh_dim_names=tuple(degrees))
    blocks = [module for module in model.modules() if type(module).__name__.endswith(_BLOCKS)]
    if "tp" in degrees:
        styles = {f"*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        styles |= {f"*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
        for block in blocks:
            for name, module in block.named_modules():
                if style := styles.get(f"*.{name.rpartition('.')[2]}"):
                    parallelize_module(module, mesh["tp"], style)
        parallelize_module(model.lm_head, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
        parallelize_module(model.model.embed_tokens, mesh["tp"], RowwiseParallel(input_layouts=Replicate()))
    if names := tuple(name for name in degrees if name != "tp"):
        policy = MixedPrecisionPolicy(autocast, torch.float32) if autocast else MixedPrecisionPolicy()
        options = {"reshard_after_forward": False} if "zero2" in degrees else {}
        for unit in (*blocks, model):
            fully_shard(unit, mesh=mesh[names], mp_policy=policy, **options)
    return model


def rank_peak(build, make_inputs, *, train=True, optimizer=torch.optim.AdamW, accumulate=1, autocast=None):
    """The allocator's peak in a steady step of `build()`'s model, DDP's buckets included."""
    model, kwargs = build().train(train), make_inputs()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    stepper = optimizer(weights) if train else None
    is_ddp = isinstance(model, DistributedDataParallel)

    def step():
        for turn in range(accumulate):
            with model.no_sync() if is_ddp and turn < accumulate - 1 else contextlib.nullcontext():
                with torch.set_grad_enabled(train), torch.autocast("cpu", autocast, autocast is not None):
                    loss = default_loss(model(**kwargs))
                if train:
                    loss.backward()
                del loss
        if train:
            stepper.step()
            stepper.zero_grad()

    step(), step()
    state = tensors_of(list(stepper.state.values())) if train else []
    held = storage_bytes([*model.parameters(), *model.buffers(), *tensors_of(kwargs), *state])
    if is_ddp:
        held += sum(bucket.buffer().nbytes for bucket in model.reducer._get_zeros_like_grad_buckets())
    # At times one of gloo's threads is the last to hold a buffer, and the profiler does not see it freed.
    peaks, has_seen_all = [], False
    while len(peaks) < _MOST_TRIES:
        levels = list(itertools.accumulate(allocations(step), initial=0))
        peaks.append(max(levels))
        has_seen_all |= not levels[-1]
        if dist.get_backend() == "fake" or all(from_all(has_seen_all and len(peaks) > 1)):
            break
    return held + min(peaks)


@contextlib.contextmanager
def fake_world(size, rank=0):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
