"""Process groups without processes, and the insides of DDP and FSDP2."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import _C, Tensor, nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from torchtailor._torch import storage
from torchtailor._torch.dispatch import unintercepted
from torchtailor._torch.patching import patched, replaced

_CPU = torch.device("cpu")
FSDP_STATE = {
    *("_device", "_device_handle", "_is_root", "all_states", "device", "device_handle", "_all_gather_result"),
    *("_reset_sharded_params", "all_gather_outputs", "_sharded_param_data", "sharded_param"),
}
"""What `restart_fsdp` and a trace replace."""
_FOREACH = "add sub mul div lerp addcmul addcdiv sqrt neg reciprocal maximum abs sign"
_ELEMENTWISE = (
    *(f"_foreach_{name}{suffix}" for name in _FOREACH.split() for suffix in ("", "_")),
    *("_fused_adam_", "_fused_adamw_", "zeros_like", "detach"),
)


@contextlib.contextmanager
def imagined_mesh(sizes: Mapping[str, int]) -> Iterator[DeviceMesh]:
    """Make this process rank 0 of a mesh, whose groups reach nobody.

    `init_process_group("fake")` would fail beside the user's own group, make every rank's subgroups, and
    leave a hook on exceptions behind.
    """
    shape, world = tuple(sizes.values()), math.prod(sizes.values())
    backend = "fake" if dist.is_initialized() and is_fake(c10d._world.default_pg) else "gloo"
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, c10d._world, "default_pg", c10d._world.default_pg)
        c10d._world.default_pg = stack.enter_context(_imagined_group(range(world), backend))
        names = {range(world): c10d._world.default_pg.group_name}
        members = [range(0, math.prod(shape[dim:]), math.prod(shape[dim + 1 :])) for dim in range(len(shape))]
        for ranks in members:
            if ranks not in names:
                names[ranks] = stack.enter_context(_imagined_group(ranks, backend)).group_name
        ranks_in_place = torch.arange(world, dtype=torch.int32, device=_CPU).view(shape)
        # DTensor caches results by mesh, so these names must be those of no real one.
        labels = tuple(f"imagined {name}" for name in sizes)
        mesh = DeviceMesh("cpu", ranks_in_place, mesh_dim_names=labels, _init_backend=False)
        mesh._dim_group_names = [names[ranks] for ranks in members]
        yield mesh


@contextlib.contextmanager
def _imagined_group(ranks: range, backend: str) -> Iterator[dist.ProcessGroup]:
    name: Any = f"torchtailor {len(ranks)} ranks, {ranks.step if ranks[1:] else 1} apart"
    store, kind = dist.HashStore(), dist.ProcessGroup.BackendType.CUSTOM
    group = dist.ProcessGroup(store, 0, len(ranks))
    group._set_default_backend(kind)
    group._register_backend(_CPU, kind, _C._distributed_c10d.FakeProcessGroup._create_internal(0, len(ranks)))
    group._set_group_name(name)
    world = c10d._world
    entries: list[tuple[Any, Any]] = [
        (world.pg_map, (backend, store)),
        (world.pg_names, name),
        (world.pg_group_ranks, {rank: index for index, rank in enumerate(ranks)}),
        (world.pg_backend_config, f"cpu:{backend}"),
        (world.pg_to_tag, name),
    ]
    _C._distributed_c10d._register_process_group(name, group)
    try:
        for table, value in entries:
            table[group] = value
        yield group
    finally:
        for table, _ in entries:
            table.pop(group, None)
        _C._distributed_c10d._unregister_process_group(name)


def group_of(argument: Any) -> dist.ProcessGroup:
    """Return the process group that a collective's op was given, boxed or by name."""
    if isinstance(argument, torch.ScriptObject):
        return dist.ProcessGroup.unbox(argument)
    return c10d._resolve_process_group(c10d.GroupName(argument)) if isinstance(argument, str) else argument


def is_fake(argument: Any) -> bool:
    """Whether that group is torch's fake one, or does not exist."""
    try:
        return bool(c10d._world.pg_map[group_of(argument)][0] == "fake")
    except (KeyError, RuntimeError, ValueError):
        return True


def is_sum(reduction: Any) -> bool:
    """Whether a collective's `reduce_op` is the plain sum."""
    return bool(reduction.op() == 0 if hasattr(reduction, "op") else reduction == "sum")


@contextlib.contextmanager
def elementwise_on_shards() -> Iterator[None]:
    """Run optimizers' elementwise ops straight on DTensors' shards, as DTensor would.

    It would first work out each weight's placement for each op, which takes 20 ms a weight.
    """
    module = sys.modules.get("torch.distributed.tensor")
    if module is None:
        yield
        return
    dtensor = module.DTensor
    handlers = dtensor._op_dispatcher._custom_op_handlers

    def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = [[t for t in tensors_of(arg) if isinstance(t, dtensor)] for arg in (*args, *kwargs.values())]
        specs = [
            [(t._spec.mesh, t._spec.placements, t.shape, t.dtype) for t in each] for each in found if each
        ]
        is_plain = len(found[0]) == len(tensors_of(args[0])) and all(each == specs[0] for each in specs)
        is_plain &= kwargs.get("dtype") is None
        if not is_plain or any(place.is_partial() for spec in specs[0] for place in spec[1]):
            del handlers[op]
            try:
                return op(*args, **kwargs)
            finally:
                handlers[op] = run
        results = op(*map(local, args), **{name: local(value) for name, value in kwargs.items()})
        if isinstance(results, Tensor):
            return dtensor(results, args[0]._spec, requires_grad=False)
        return results and [
            dtensor(result, like._spec, requires_grad=False)
            for result, like in zip(results, args[0], strict=True)
        ]

    def local(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(local, argument))
        return argument._local_tensor if isinstance(argument, dtensor) else argument

    def tensors_of(argument: Any) -> Sequence[Any]:
        return argument if isinstance(argument, (list, tuple)) else [argument]

    packets = (getattr(torch.ops.aten, name) for name in _ELEMENTWISE if hasattr(torch.ops.aten, name))
    ops = [getattr(packet, name) for packet in packets for name in packet.overloads() if "out" not in name]
    ours = dict.fromkeys((op for op in ops if op not in handlers), run)
    handlers.update(ours)
    try:
        yield
    finally:
        for op in ours:
            del handlers[op]


@functools.cache
def shard_cpu_attention_by_heads() -> None:
    """Give DTensor the rule that it has for CUDA's attention. It would search for minutes to find one."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    def rule(results: int, *args: Any, attn_mask: Any = None, scale: Any = None) -> list[Any]:
        specs = [arg for arg in args if hasattr(arg, "mesh")]
        is_even = all(spec.shape[1] % spec.mesh.size() == 0 for spec in specs)
        masks = [] if attn_mask is None else [attn_mask]
        return [
            ([place] * results, [place if hasattr(arg, "mesh") else None for arg in (*args, *masks)])
            for place in (Replicate(), *[Shard(1)] * (is_even and not masks))
        ]

    aten = torch.ops.aten
    register_sharding(aten._scaled_dot_product_flash_attention_for_cpu.default)(functools.partial(rule, 2))
    register_sharding(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)(
        functools.partial(rule, 3)
    )


def placements_worked_out_unseen() -> contextlib.AbstractContextManager[None]:
    """For an op without a rule, DTensor tries its decomposition on `meta`, which is no part of the step."""
    module = sys.modules.get("torch.distributed.tensor._decompositions")
    if module is None:
        return contextlib.nullcontext()

    def unseen(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with unintercepted():
            return proceed(*args, **kwargs)

    return patched(module.DecompShardingStrategy, "propagate_strategy", unseen)


def fsdp_holders(model: nn.Module) -> list[Any]:
    """Return the objects in which FSDP2 keeps tensors and state for a model."""
    found: dict[int, Any] = {}
    for state in _fsdp_states(model):
        groups = state._fsdp_param_groups
        weights = (weight for group in groups for weight in group.fsdp_params)
        own = state, state._state_ctx, state._comm_ctx, *groups, *(g.comm_ctx for g in groups), *weights
        found |= {id(each): each for each in own}
    return list(found.values())


def _fsdp_states(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    modules = (module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule))
    return list(dict.fromkeys(module._get_fsdp_state() for module in modules))


@contextlib.contextmanager
def sharding_for_rank_0() -> Iterator[None]:
    """Spare `fully_shard` what it does for each weight: a view of every rank's piece, and a new mesh."""

    def first_pieces(tensor: Tensor, num_chunks: int, dim: int) -> list[Tensor]:
        return [tensor.narrow(dim, 0, -(-tensor.shape[dim] // num_chunks))] * num_chunks

    module = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param"]
    concatenate = DeviceMesh._concatenate
    joined = functools.cache(lambda *meshes: concatenate(list(meshes)))
    with (
        replaced(module, "_chunk_with_empty", first_pieces),
        replaced(DeviceMesh, "_concatenate", staticmethod(lambda meshes: joined(*meshes))),
    ):
        yield


def forget_fsdp(module: nn.Module) -> None:
    """Drop what torch has noted of a module under `fully_shard`, outside the module itself."""
    sys.modules["torch.distributed._composable_state"]._module_state_mapping.pop(module, None)


def is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def fsdp_offloads(model: nn.Module) -> bool:
    groups = (group for state in _fsdp_states(model) for group in state._fsdp_param_groups)
    return any(weight.offload_to_cpu for group in groups for weight in group.fsdp_params)


def restart_fsdp(model: nn.Module) -> None:
    """Put FSDP2 on the CPU, with all weights sharded and none ever gathered. A snapshot must undo this."""
    for state in _fsdp_states(model):
        state._device, state._device_handle, state._is_root = _CPU, torch.cpu, None
        state._state_ctx.all_states, state._state_ctx.post_optim_event = [], None
        state._comm_ctx.all_gather_state = None
        for group in state._fsdp_param_groups:
            group.device, group.device_handle, group._all_gather_result = _CPU, torch.cpu, None
            group._reshard_after_forward_event, group._post_forward_indices = None, []
            group._reset_sharded_params = True  # which would compare the weights' addresses
            for weight in group.fsdp_params:
                weight.device, weight.all_gather_outputs, weight._unsharded_inner_tensors = _CPU, [], []
                vars(weight).pop("_unsharded_param", None)
            group._to_sharded()


def refresh_fsdp(model: nn.Module) -> None:
    """Point FSDP2 at the tensors that its weights have now, as its first call would."""
    for state in _fsdp_states(model):
        for weight in (weight for group in state._fsdp_param_groups for weight in group.fsdp_params):
            weight.reset_sharded_param()


def fsdp_layout(model: nn.Module) -> dict[str, int]:
    """Return the degrees of data parallelism with which FSDP2 holds a model's first block."""
    groups = [group for state in _fsdp_states(model) for group in state._fsdp_param_groups]
    if not groups:
        return {}
    sharding = "fsdp" if any(group.post_forward_mesh_info for group in groups) else "zero2"
    info = groups[-1].mesh_info
    return {"ddp": getattr(info, "replicate_mesh_size", 1), sharding: getattr(info, "shard_mesh_size", 1)}


def restart_ddp(wrapper: DistributedDataParallel) -> None:
    """Give DDP a new reducer, for the weights that its module now has. A snapshot must undo this."""
    vars(wrapper).update(device_ids=None, output_device=None, device_type="cpu", device=_CPU)
    vars(wrapper).update(_has_rebuilt_buckets=False, require_forward_param_sync=True)
    weights, are_sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(weights)
    with _with_any_batch_norm():
        wrapper._ddp_init_helper(weights, are_sparse, names, wrapper.static_graph)
    if wrapper.static_graph:
        wrapper.static_graph = False
        wrapper._set_static_graph()


def _with_any_batch_norm() -> contextlib.AbstractContextManager[None]:
    """DDP refuses `SyncBatchNorm` on a CPU, where ghosts are."""
    return replaced(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)


def hook_ddp(module: nn.Module, group: Any, *, finds_unused: bool = False) -> DistributedDataParallel:
    """Put DDP around a module's calls by hooks, so that its callers and its names stay the same."""
    with _with_any_batch_norm():
        wrapper = DistributedDataParallel(
            module, process_group=group, init_sync=False, find_unused_parameters=finds_unused
        )
    module.register_forward_pre_hook(lambda _, a, k: wrapper._pre_forward(*a, **k), with_kwargs=True)
    module.register_forward_hook(lambda _, args, output: wrapper._post_forward(output))
    return wrapper


def with_comparable_storages() -> contextlib.AbstractContextManager[None]:
    """DDP asks whether a gradient is in its bucket, which reads the pointer of a storage but not its data."""
    return replaced(storage, "_seal", storage._forbid_reading)


def has_ddp_hooks(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._comm_hooks)


def has_reduced(wrapper: DistributedDataParallel) -> bool:
    """Whether DDP's last backward pass ended, which takes a gradient for each weight."""
    try:
        wrapper.reducer._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def rebuild_buckets(wrapper: DistributedDataParallel) -> None:
    """Order DDP's buckets as the first backward pass filled them, which its next call would do."""
    wrapper.reducer._rebuild_buckets()
