"""Makes torch's own DDP and FSDP2 run on the ghosts that stand in for a model's weights."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchtailor._torch import checks, distributed
from torchtailor.errors import InputError
from torchtailor.hardware.links import network_of, python_seconds
from torchtailor.trace.collectives import Collectives
from torchtailor.trace.reading import Reader
from torchtailor.trace.recorder import Recorder
from torchtailor.trace.standins import StandIns
from torchtailor.trace.world import Alone, World

UNUSED_PARAMETERS = "Some parameters get no gradient, so DDP runs with find_unused_parameters=True."


class Rank(Alone):
    """All that it changes is in the snapshot of `stand_ins`, which must have the model already."""

    def __init__(
        self, model: nn.Module, world: World | None, recorder: Recorder, stand_ins: StandIns, reader: Reader
    ) -> None:
        self._model, self._world, self._reader = model, world, reader
        self._collectives = Collectives(
            recorder, lambda: world.network if world else network_of(recorder.device)
        )
        self._has_streams = False
        self._wrappers: list[DistributedDataParallel] = []
        self._hooked: list[DistributedDataParallel] = []
        if world is None:
            return
        checks.data_parallel()
        self._wrappers = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
        if any(map(distributed.is_fsdp1, model.modules())):
            raise InputError(
                "FullyShardedDataParallel keeps this model's weights to itself. Estimate the model before it "
                'is wrapped, with parallel="fsdp=N", or wrap it with fully_shard.'
            )
        if distributed.fsdp_offloads(model):
            reader.assume(
                "What FSDP offloads to the host is counted on the device, and is copied in no time."
            )
        holders = distributed.fsdp_holders(model)
        stand_ins.add([vars(holder) for holder in holders])
        distributed.restart_fsdp(model)
        self.has_ddp = bool(self._wrappers or world.replicated)
        self.defers_gradients = self.has_ddp or world.defers_gradients
        self.has_hooks = self.has_ddp or bool(holders)
        self._has_streams = bool(holders) and recorder.device.backend == "cuda"
        self._charge_python(recorder, "fsdp" if holders else "tp")
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):  # its kernels are CUDA's alone
                vars(module)["forward"] = functools.partial(nn.BatchNorm1d.forward, module)
                reader.assume("SyncBatchNorm is costed as batch norm, without its collectives.")

    def _charge_python(self, recorder: Recorder, engine: str) -> None:
        def charge(count: int, *_: object) -> None:
            recorder.spend_in_python(
                count * python_seconds(recorder.device, engine, train=torch.is_grad_enabled())
            )

        for module in self._model.modules() if recorder.device.backend == "cpu" else ():
            if count := sum(hasattr(weight, "placements") for weight in module.parameters(recurse=False)):
                module.register_forward_pre_hook(functools.partial(charge, count))

    @property
    def communicators(self) -> int:
        return len(self._collectives.groups)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._collectives.booked())
            stack.enter_context(distributed.elementwise_on_shards())
            stack.enter_context(distributed.placements_worked_out_unseen())
            if self._has_streams:
                stack.enter_context(self._collectives.with_cuda_streams())
            if self.has_ddp:
                stack.enter_context(distributed.with_comparable_storages())
            warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # until the trace ends
            yield

    def start(self) -> None:
        for wrapper in self._wrappers:
            if distributed.has_ddp_hooks(wrapper):
                self._reader.assume("DDP's communication hook is left out: it sends whole gradients.")
            distributed.restart_ddp(wrapper)
        for name, group in self._world.replicated.items() if self._world else ():
            self._hooked.append(distributed.hook_ddp(self._model.get_submodule(name), group))
        self._wrappers += self._hooked

    def settle(self) -> None:
        for wrapper in self._wrappers:
            if wrapper in self._hooked and not distributed.has_reduced(wrapper):
                self._reader.assume(UNUSED_PARAMETERS)
                wrapper.find_unused_parameters = True
                distributed.restart_ddp(wrapper)
            distributed.rebuild_buckets(wrapper)
        self._collectives.restart()

    @contextlib.contextmanager
    def unsynchronised(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for wrapper in self._wrappers:
                stack.enter_context(wrapper.no_sync())
            for module in self._model.modules() if self._world and self._world.defers_gradients else ():
                if set_sync := getattr(type(module), "set_requires_gradient_sync", None):
                    set_sync(module, False, recurse=False)
                    stack.callback(set_sync, module, True, recurse=False)
            yield
