"""Plans that are made on a CPU and applied on GPUs. Fake tensors and mocks stand in for those."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import torchtailor as tt
from support.decoding_ranks import Attention
from support.sharding import mlp
from torchtailor._torch.dispatch import unintercepted, without_function_modes
from torchtailor.passes.shard.problem import Capture, capture_as_on_a_cpu
from torchtailor.profiling.step import make_step
from torchtailor.records.shard import Link, Setting

SETTING = Setting((2,), (Link(0.0, 1e9),), None, False, False, False, 1.0)
CPU = torch.device("cpu")


class FusedKernels(TorchFunctionMode):
    """A GPU's kernels take dropout, and leave their result with the positions before the heads."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is functional.scaled_dot_product_attention:
            _, heads, length, width = result.shape
            with without_function_modes(), unintercepted(), torch.no_grad():
                result.as_strided_(result.shape, (length * heads * width, width, heads * width, 1))
        return result


@pytest.mark.parametrize(
    ("dropout", "kernels"), [(0.1, FusedKernels), (0.0, lambda: sdpa_kernel(SDPBackend.MATH))]
)
def test_the_graph_of_a_cpu_is_found_under_other_kernels(dropout, kernels):
    step = make_step(Attention(dropout), torch.randn(1, 6, 16), None, train=True)
    planned = Capture(step, SETTING, CPU).digest
    with kernels():
        assert Capture(step, SETTING, CPU).digest != planned
        assert capture_as_on_a_cpu(step, SETTING, CPU).digest == planned


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build")
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_the_graph_of_a_cpu_is_found_on_cuda(dropout):
    with torch.device("meta"):
        step = make_step(Attention(dropout), torch.empty(2, 6, 16), None, train=False)
    planned = Capture(step, SETTING, CPU).digest
    assert capture_as_on_a_cpu(step, SETTING, torch.device("cuda")).digest == planned


class MeshMadeError(Exception):
    pass


@pytest.mark.parametrize("standard", [False, True])
@pytest.mark.parametrize(
    ("backends", "local_rank", "expected"),
    [
        ("cpu:gloo,cuda:nccl", "3", [("set_device", 3), "gather", ("mesh", "cuda")]),
        ("cuda:nccl", None, [("set_device", 1), "gather", ("mesh", "cuda")]),
        ("cpu:gloo,cuda:gloo", "3", ["gather", ("mesh", "cpu")]),
    ],
)
def test_a_bare_process_group_gets_its_device_before_anything_is_sent(
    backends, local_rank, expected, standard, monkeypatch
):
    model, args, _ = mlp(batch=2)
    plan, events = tt.shard(model, args, mesh=2, standard=standard), []

    def gather(found, value, group):
        events.append("gather")
        found[:] = [value] * len(found)

    def make_mesh(self, device_type, *args, **kwargs):
        events.append(("mesh", device_type))
        raise MeshMadeError

    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    answers = {
        dist: {"is_initialized": True, "get_backend": "undefined", "get_backend_config": backends}
        | {"get_rank": 1, "get_world_size": 2},
        torch.cuda: {"is_available": True, "is_initialized": False, "device_count": 4},
    }
    with contextlib.ExitStack() as stack:
        for module, values in answers.items():
            for name, value in values.items():
                stack.enter_context(mock.patch.object(module, name, return_value=value))
        stack.enter_context(mock.patch.object(dist, "all_gather_object", gather))
        stack.enter_context(
            mock.patch.object(torch.cuda, "set_device", lambda n: events.append(("set_device", n)))
        )
        stack.enter_context(mock.patch.object(DeviceMesh, "__init__", make_mesh))
        with pytest.raises(MeshMadeError):
            plan.apply(model)
    assert events == expected
