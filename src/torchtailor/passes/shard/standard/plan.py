"""A standard layout, and putting it to work under `torchrun`."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from rich.console import RenderableType
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from torchtailor.errors import InputError, PlanError
from torchtailor.hardware.links import Network
from torchtailor.passes.budget import limit_of, terms_of
from torchtailor.passes.fingerprint import fingerprint, require_match
from torchtailor.passes.plan import Plan
from torchtailor.passes.shard.agreement import together
from torchtailor.passes.shard.collectives import GroupCollectives
from torchtailor.passes.shard.plan import (
    default_device_type,
    offered_tensors,
    require_group,
    require_same,
    require_same_layers,
    require_tensors,
)
from torchtailor.passes.shard.quantized import quantized_layers
from torchtailor.passes.shard.standard.running import UNDO, hand_over
from torchtailor.passes.shard.standard.search import LayoutSearch, some_rows
from torchtailor.passes.shard.standard.verification import verify_layout
from torchtailor.passes.shard.weights import Offer
from torchtailor.profiling.parallel.engines import blocks_of, mesh_sizes, uses_fsdp
from torchtailor.profiling.parallel.rank_step import require_unwrapped
from torchtailor.profiling.step import Loss, OptimizerFactory, Step
from torchtailor.profiling.summary import summarise
from torchtailor.records.files import Format, StrPath
from torchtailor.records.parallel import Degrees, StandardRecord
from torchtailor.records.plan import Verification
from torchtailor.report.launchers import LAUNCHERS
from torchtailor.report.standard import standard_view
from torchtailor.trace.rank import UNUSED_PARAMETERS


class StandardPlan(Plan, StandardRecord):
    """The best layout of DDP, FSDP2 and tensor parallelism, with its checkpointing and micro-batch."""

    FORMAT = Format("standard-plan")

    @property
    def budget(self) -> int:
        """Each rank's memory budget, in bytes."""
        return self.terms.budget

    def settings(self, launcher: str) -> dict[str, Any]:
        """Return the plan as the config of `"accelerate"`, `"deepspeed"` or `"torchtitan"`.

        Raises:
            PlanError: if that launcher has no such layout.
        """
        if launcher not in LAUNCHERS:
            raise InputError(f"There are settings for {', '.join(LAUNCHERS)}, and not for {launcher!r:.80}.")
        values, notes = LAUNCHERS[launcher].settings(self)
        if not values:
            raise PlanError(f"{launcher} cannot run {self.parallel}. {notes[0]} Use plan.apply.")
        return values

    def apply(
        self,
        model: nn.Module,
        device_mesh: DeviceMesh | None = None,
        *,
        checkpoint: StrPath | None = None,
        inplace: bool = False,
    ) -> nn.Module:
        """Hand a copy of the model to DDP, `fully_shard` and `parallelize_module`. Every rank calls this.

        Args:
            model: with real weights, of which the first rank's count, or on `meta`.
            device_mesh: the ranks to use, in their order. By default all.
            checkpoint: the weights: a `torch.distributed.checkpoint`, safetensors, or a file of `torch.save`.
            inplace: change and return `model` itself. Its parameters are then other objects.

        Raises:
            PlanError: on every rank, if any has another plan or model, or the ranks are too few or too many.
        """
        return self._on_mesh(model, self._device_mesh(device_mesh), checkpoint, inplace)

    def _on_mesh(
        self, model: nn.Module, mesh: DeviceMesh, checkpoint: StrPath | None, inplace: bool
    ) -> nn.Module:
        comm = GroupCollectives(mesh)
        _, offers = together(lambda: self._offer(model, checkpoint), comm.groups, share=True)
        require_same([digest for digest, _ in offers])
        together(lambda: require_tensors(model, offers[0][1]), comm.groups)
        if quantized_layers(model):
            require_same_layers(model, comm, checkpoint)
        if checkpoint is None and any(name not in offers[0][1] for name, _ in model.named_parameters()):
            raise PlanError("The first rank's model is on `meta`. Give it real weights, or pass checkpoint=.")
        return hand_over(self, model, mesh, offers[0][1], checkpoint, inplace)

    def remove(self, model: nn.Module) -> None:
        """Undo `apply(model, inplace=True)`, with the weights as they are now. Every rank calls this."""
        job, undo = vars(model).get(UNDO, (None, None))
        if job != self.job:
            raise PlanError(f"This plan has not been applied in place to this {type(model).__name__}.")
        undo()

    def verify(  # type: ignore[override]
        self,
        model: nn.Module,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        device_mesh: DeviceMesh | None = None,
        loss: Loss | None = None,
        optimizer: str | OptimizerFactory | None = None,
        tolerance: float | None = None,
    ) -> Verification:
        """On every rank, really run one call of each replica on this global batch, with dropout off.

        Raises:
            PlanError: on every rank, if outputs or gradients differ, or a peak is above the budget.
        """
        mesh = self._device_mesh(device_mesh)
        sharded = self._on_mesh(model, mesh, None, False)
        return verify_layout(
            self, model, sharded, args, kwargs, GroupCollectives(mesh), loss, optimizer, tolerance
        )

    def __rich__(self) -> RenderableType:
        return standard_view(self)

    def _whole_view(self) -> RenderableType:
        return standard_view(self, whole=True)

    def _device_mesh(self, given: DeviceMesh | None) -> DeviceMesh:
        sizes, world = mesh_sizes(self.degrees), self.degrees.world
        require_group(world, given)
        ranks = torch.arange(dist.get_world_size(), device="cpu") if given is None else given.mesh
        # Before any group is made, which would wait for ever on ranks that make others.
        require_same(together(lambda: self.parallel, [None], share=True)[1] if given is None else [None])
        if ranks.numel() != world or not torch.equal(ranks.flatten(), ranks.flatten().sort().values):
            raise PlanError(
                f"This plan is for {world} ranks in ascending order, and has "
                f"{ranks.flatten().tolist()!s:.80}. Start {world} processes, or plan for {ranks.numel()}."
            )
        kind = default_device_type() if given is None else given.device_type
        return DeviceMesh(kind, ranks.reshape(*sizes.values()), mesh_dim_names=tuple(sizes))

    def _offer(self, model: nn.Module, checkpoint: StrPath | None) -> tuple[str, Offer]:
        require_unwrapped(model)
        require_match(self.model, model)
        text = repr((self.model, self.job, self.styles, checkpoint is None))
        return hashlib.sha256(text.encode()).hexdigest(), offered_tensors(model, checkpoint)


def plan_standard(step: Step, mesh: tuple[int, ...], budget: object, network: Network) -> StandardPlan:
    require_unwrapped(step.model)
    search = LayoutSearch(step, network, limit_of(budget, step), is_device_limit=budget is None)
    found = search.run(mesh)
    best = found.ranking[0]
    degrees = Degrees.parse(best.job.parallel)
    args, kwargs = some_rows((step.args, step.kwargs), 0, best.job.micro_batch)
    terms = terms_of(replace(step, args=args, kwargs=kwargs), found.budget, best.figures.needed)
    parts = f"{best.job.splits} micro-batches of " * (best.job.splits > 1)
    conditions = {
        f"Each rank runs on {step.device.name}.": True,
        f"Each replica passes its own share of the batch: {parts}{best.job.micro_batch} of its rows.": True,
        "The ranks of a tensor-parallel group pass the same rows.": degrees.tp > 1,
        "FSDP casts floating-point inputs to autocast's dtype.": uses_fsdp(degrees) and step.autocast,
        "Only the loss is held during backward.": step.train,
    }
    return StandardPlan(
        model=fingerprint(step.model),
        before=summarise(search.before),
        after=summarise(found.trace),
        ranking=tuple(each.ranked() for each in found.ranking),
        rejected=found.rejected,
        styles=found.styles,
        blocks=tuple(blocks_of(step.model)),
        finds_unused=UNUSED_PARAMETERS in found.trace.assumptions,
        node_size=network.node_size,
        terms=replace(terms, conditions=tuple(text for text, applies in conditions.items() if applies)),
    )
