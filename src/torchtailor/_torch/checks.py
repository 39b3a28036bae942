"""A quick trial of each private mechanism of torch that we lean on. Call one before relying on it."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchtailor._torch import autograd, cuda, dispatch, hooks, live, module_tables, recompute, storage
from torchtailor._torch.selfcheck import expect, self_check

aten = torch.ops.aten


def _check(task: str) -> Callable[[Callable[[], None]], Callable[[], None]]:
    return lambda trial: self_check(task)(_undisturbed()(trial))


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Set aside whatever the caller is in the middle of."""
    with (
        dispatch.without_function_modes(),
        dispatch.unintercepted(),
        torch.inference_mode(False),
        torch.enable_grad(),
        cuda.without_autocast(),
    ):
        yield


@contextlib.contextmanager
def _noting_ops() -> Iterator[list[Any]]:
    seen: list[Any] = []

    def note(op: Any, args: Any, kwargs: Any) -> Any:
        seen.append(op)
        return op(*args, **kwargs)

    with dispatch.op_interceptor(note):
        yield seen


def _leaf() -> Tensor:
    return torch.ones(2, 2, dtype=torch.float32, requires_grad=True)


@_check("see a model's ops")
def op_interceptor() -> None:
    leaf, index = _leaf(), torch.zeros(2, 2, dtype=torch.int64)
    with _noting_ops() as seen:
        leaf.gather(0, index).sum().backward()
    expect(aten.gather.default in seen and aten.new_zeros.default in seen, "some of them pass unseen")
    expect(aten.scatter_add_.default in seen, "torch runs other ops when it is watched")
    with _noting_ops() as seen:
        torch.tensor([1.0])
        with dispatch.unintercepted():
            leaf.exp()
        with torch.inference_mode():
            leaf.matmul(leaf)
        with recompute.InterceptAll(lambda _, args, __: aten.sign(*args)):
            index.abs()
    expected = [aten.lift_fresh.default, aten.mm.default, aten.sign.default]
    expect(seen == expected, f"it saw {seen} for {expected}")
    expect(not dispatch.is_intercepting(), "watching does not end")


@_check("follow autograd")
def autograd_nodes() -> None:
    leaf, running, tokens = _leaf(), [], []
    number = autograd.next_node_number()
    product = leaf * leaf
    node: Any = product.grad_fn
    expect(autograd.node_number(node) == number, "its nodes are not numbered in order")
    expect(autograd.accumulated_leaf(node.next_functions[0][0]) is leaf, "its leaves cannot be found")
    node.register_prehook(lambda _: running.append(autograd.running_node()))
    product.sum().backward()
    expect(running == [node], "it does not say which node is running")
    alone = torch.ones(2)
    was_alone, view = autograd.could_be_summed_into(alone), alone[:1]
    expect(was_alone and not autograd.could_be_summed_into(view), "a storage's users cannot be counted")
    # Past its wrapper, which would spend a second on importing Dynamo.
    plain_checkpoint: Any = getattr(checkpoint, "__wrapped__", checkpoint)
    options = {"use_reentrant": False, "preserve_rng_state": False}
    plain_checkpoint(lambda: tokens.append(autograd.open_checkpoint()), **options)
    expect(tokens[0] is not None, "checkpoints cannot be recognised")


@_check("make tensors without data")
def dataless_tensors() -> None:
    empty = storage.dataless_storage(16)
    expect(storage.tensor_on(empty, torch.float32, 0, (4,), (1,)).nbytes == empty.nbytes(), "they lose size")
    discarded = storage.zeroed_storage(16)
    storage.discard_data(discarded)
    for dataless in (empty, discarded):
        try:
            storage.tensor_on(dataless, torch.uint8, 0, (16,), (1,)).data_ptr()
        except RuntimeError as error:
            expect(any(message in str(error) for message in storage.NO_DATA_MESSAGES), str(error))
        else:
            expect(False, "reading one does not raise")
    tensor = torch.ones(2)
    vars(tensor.untyped_storage())["mark"] = True
    expect(hasattr(tensor[1].untyped_storage(), "mark"), "a storage forgets its attributes")


@_check("predict for a GPU")
def cuda_rules() -> None:
    leaf = _leaf()
    expect(aten.linear.default in cuda.autocast_ops("CUDA"), "it does not list the ops of CUDA's autocast")
    expect({"flash", "math"} <= set(cuda.attention_priority()), "it has other attention kernels")
    respelt = {aten.dropout.default: lambda _, data, *__: data.exp()}
    with _noting_ops() as seen, cuda.intercepting(respelt), cuda.optimizers_as_on_gpu():
        expect(torch.dropout(leaf, 0.5, True).requires_grad, "CUDA's rules would come after autograd")
        with torch.inference_mode():
            torch.dropout(leaf, 0.5, True)
        expect(cuda.optimizers_choose_foreach(), "its optimizers cannot be made to act as on a GPU")
    expect(seen == [aten.exp.default] * 2, "CUDA's rules would be skipped")


@_check("watch a real run")
def live_run() -> None:
    leaf, ends = _leaf(), list[int]()
    with autograd.own_saving_hooks(recompute.unchanged, recompute.unchanged):  # not the caller's
        result = leaf.sin()
    expect(len(live.saved_by(result.grad_fn)) == 1, "autograd hides what it saves")
    leaf.register_hook(lambda _: live.after_backward(lambda: ends.append(live.backward_id())))
    result.sum().backward()
    expect(ends and ends[0] >= 0, "the end of a backward pass cannot be seen")
    expect(live.sees_compiled_calls(), "calls of compiled code cannot be seen")


@_check("recompute activations")
def saving_hooks() -> None:
    leaf, noticed = _leaf(), list[Tensor]()
    with autograd.own_saving_hooks(Tensor.detach, recompute.unchanged):
        expect(recompute.saving_hooks()[1] is recompute.unchanged, "autograd's hooks cannot be read")
        with recompute.noticing_saves(noticed.append):
            leaf.sin()
    expect(len(noticed) == 1, "saved tensors pass unseen")
    written = torch.ones(2)
    witness = recompute.version_witness(written)
    written.add_(1)
    expect(recompute.version_of(witness) == 1, "writes to tensors pass unseen")


@_check("rewrite a model")
def module_state() -> None:
    module = nn.Identity()
    expect(set(module_tables.TENSOR_TABLES) <= vars(module).keys(), "modules keep their tensors elsewhere")
    for register in (module.register_forward_hook, module.register_full_backward_hook):
        with register(print):
            expect(hooks.is_hooked(module), "modules keep their hooks elsewhere")


@_check("trace several ranks")
def data_parallel() -> None:
    distributed = importlib.import_module("torchtailor._torch.distributed")
    fsdp = importlib.import_module("torch.distributed.fsdp")
    layer, freed = nn.Linear(4, 4, device="meta"), storage.dataless_storage(16)
    with distributed.imagined_mesh({"first": 2, "second": 2}) as mesh:
        ranks = torch.distributed.get_process_group_ranks(distributed.group_of(mesh.get_group(0).boxed()))
        expect(ranks == [0, 2], "process groups cannot be made without processes")
        fsdp.fully_shard(layer, mesh=mesh)
        expect(list(distributed.fsdp_layout(layer).values()) == [2, 2], "FSDP hides its mesh")
        known = {name for holder in distributed.fsdp_holders(layer) for name in vars(holder)}
        expect(known >= distributed.FSDP_STATE, "FSDP keeps its state elsewhere")
        distributed.restart_fsdp(layer)
    storage.resize_dataless(freed, 32)
    expect(freed.nbytes() == 32, "a storage without data cannot be resized")


@_check("offload weights or optimizer state")
def storage_swaps() -> None:
    tensor, other = torch.zeros(4, device="cpu"), torch.ones(4, device="cpu")
    view = tensor[2:]
    storage.swap_data(
        tensor.untyped_storage(), storage.storage_at(other.data_ptr(), other.device, other.nbytes)
    )
    expect(view.tolist() == [1, 1], "a storage cannot be given other memory")


@_check("capture a graph")
def graph_capture() -> None:
    export = importlib.import_module("torchtailor._torch.export")  # it imports Dynamo
    proxy_tensor = importlib.import_module("torch.fx.experimental.proxy_tensor")
    nodes, in_function = list[Any](), list[bool]()

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(_: Any) -> None:
            in_function.append(export.in_autograd_function())

    def traced(data: Tensor) -> Tensor:
        with export.watch_tracer(nodes.append, contextlib.nullcontext, print):
            return data.exp()

    Noting.apply()
    expect(in_function == [True], "custom autograd functions cannot be recognised")
    proxy_tensor.make_fx(traced)(torch.ones(2))
    expect([node.target for node in nodes] == [aten.exp.default], "its tracer cannot be watched")
