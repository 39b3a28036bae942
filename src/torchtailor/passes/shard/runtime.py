"""The forward pass of a sharded model: it finds the program for this call, planning one if it must."""

import contextlib
import dataclasses
import functools
import gc
import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtailor._torch.hooks import has_backward_hooks, hook_numbers
from torchtailor.errors import BudgetError, PlanError
from torchtailor.graph.export import ExportError, flatten_call, signature
from torchtailor.hardware.devices import Device
from torchtailor.passes.shard.agreement import agree_on_call, gathered, together
from torchtailor.passes.shard.cache_tensors import CacheTensor, with_cache_cut, without_cache_values
from torchtailor.passes.shard.collectives import GroupCollectives
from torchtailor.passes.shard.copies import batch_of, require_plain
from torchtailor.passes.shard.formulation import Optimizer
from torchtailor.passes.shard.kv_cache import held_in_caches
from torchtailor.passes.shard.planner import best_proposal
from torchtailor.passes.shard.prepared import Prepared, Resizing
from torchtailor.passes.shard.problem import Assignment, Capture, Dims, Problem, capture_as_on_a_cpu
from torchtailor.passes.shard.quantized import sharded_parameters
from torchtailor.passes.shard.resizing import CallSizes, labels_of, resizer_for, sizes_of
from torchtailor.passes.shard.size_ranges import range_around
from torchtailor.passes.shard.varying import LiveSizes
from torchtailor.passes.shard.weights import placements_of
from torchtailor.profiling.step import Call, Loss, Step, default_loss
from torchtailor.records.shard import Schedule, Setting, ShardRecord
from torchtailor.runtime.cache import Cache
from torchtailor.runtime.forward_overrides import Unwrapping
from torchtailor.runtime.guards import Modes, StepAsCalled, call_key, describe_call, modes_now, named_call
from torchtailor.runtime.overrides import Forward, override_forward, overrides_on, remove_overrides
from torchtailor.state.guards import describe
from torchtailor.state.quantized import packed_in
from torchtailor.state.structure import Flat, flatten

_MOST_PROGRAMS, _MOST_UNUSED_TEMPLATES, _MISSES_BEFORE_A_WARNING = 16, 8, 2
_WEIGHT_OF_A_REFUSAL = 2
_SEEDS = 2**52  # They travel as doubles.
_LONGEST_REPLAN = 10.0


Result = TypeVar("Result")


class _Request(NamedTuple):
    call: Call
    flat: Flat
    key: Hashable
    """All that a program depends on, but for the arguments' structure and sizes."""
    sizes: CallSizes | None
    """`None` if no template can serve the call."""
    is_own: bool
    """Whether it is the call that the plan was made for, which runs the plan's own schedule."""


@dataclasses.dataclass
class _Family:
    """Calls that differ only in their sizes. What has differed once is a symbol in the next export."""

    key: Hashable
    calls: deque[CallSizes] = dataclasses.field(default_factory=lambda: deque(maxlen=_MOST_PROGRAMS))
    unused: int = 0
    """How many templates in a row have served only the call that they were exported for."""
    refusal: str = ""
    """Why the last template that failed did so."""
    misses: int = 0
    """How many sizes in a row were planned one by one."""


def install(model: nn.Module, plan: ShardRecord, comm: GroupCollectives, device: Device, loss: Loss) -> None:
    """Give the model a runtime, and each of its parts too: `generate` calls an encoder by itself."""
    weights = {id(weight): plan.weights[name] for name, weight in sharded_parameters(model).items()}
    trained = {id(weight) for weight in model.parameters() if weight.requires_grad and plan.after.step.train}
    # A part may be called while the others hold their gradients.
    sizes = {key: weight.bytes_per_rank * (1 + (key in trained)) for key, weight in weights.items()}
    sizes |= {id(buffer): buffer.nbytes for buffer in model.buffers() if buffer.layout is torch.strided}
    total, for_parts = sum(sizes.values()), dataclasses.replace(plan.setting, loss_only=False)
    for module in model.modules():
        own = [id(tensor) for tensor in (*module.parameters(), *module.buffers())]
        dims = {
            name: weights[id(weight)].dims
            for name, weight in module.named_parameters()
            if id(weight) in weights
        }
        elsewhere = plan.after.memory.optimizer + total - sum(sizes.get(key, 0) for key in own)
        if module is model:
            override_forward(module, _RankRuntime(plan, plan.setting, dims, elsewhere, comm, device, loss))
        elif own and not packed_in(module):
            override_forward(
                module, _PartRuntime(plan, for_parts, dims, elsewhere, comm, device, default_loss)
            )


def schedule_on(model: nn.Module) -> Schedule | None:
    """Return the schedule of the plan that has been applied to this model, if any has."""
    wrappers = (override.wrapper for override in overrides_on(model))
    return next((wrapper.schedule for wrapper in wrappers if type(wrapper) is _RankRuntime), None)


def with_cache_as_planned(model: nn.Module, call: Call) -> Call:
    """Return the call with its KV cache cut, as the sharded model's latest program takes it."""
    wrappers = (override.wrapper for override in overrides_on(model))
    return next(wrapper for wrapper in wrappers if type(wrapper) is _RankRuntime).cut_as_latest(call)


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        remove_overrides(module, lambda wrapper: isinstance(wrapper, _RankRuntime))


class _RankRuntime:
    """A wrapper for the model's `forward`."""

    def __init__(
        self,
        plan: ShardRecord,
        setting: Setting,
        dims: Mapping[str, Dims],
        elsewhere: int,
        comm: GroupCollectives,
        device: Device,
        loss: Loss,
    ) -> None:
        """`elsewhere` are the bytes of the budget that a call does not see, such as the optimizer's."""
        self._setting, self.schedule, self._comm = setting, plan.schedule, comm
        self._dims, self._elsewhere = dims, elsewhere
        self._device, self._loss, self._accumulate = device, loss, plan.after.step.accumulate
        self._terms = plan.terms if type(self) is _RankRuntime else None
        self._prepared, self._families = Cache[Prepared](_MOST_PROGRAMS), Cache[_Family](_MOST_PROGRAMS)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_RankRuntime":
        return self  # It holds nothing of any one model.

    def __reduce__(self) -> Any:
        raise PlanError(
            "A sharded model cannot be pickled. Save its state_dict with torch.distributed.checkpoint."
        )

    def __call__(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # Nothing here may hold the cache's tensors, which the program frees one by one.
        prepared, seed = self._program_for(module, forward, (args, kwargs))
        prepared.require_writable((args, kwargs))
        return prepared.run(module, with_cache_cut((args, kwargs), prepared.cache_inputs, self._comm), seed)

    def cut_as_latest(self, call: Call) -> Call:
        return with_cache_cut(call, self._prepared.entries()[0].cache_inputs, self._comm)

    def _program_for(
        self, module: nn.Module, forward: Callable[..., Any], call: Call
    ) -> tuple[Prepared, int]:
        flat = flatten_call(*call)
        modes = modes_now(self._comm.device.type)
        modes = modes._replace(
            train=modes.train and any(t.requires_grad for t in (*flat.tensors, *module.parameters()))
        )
        kinds = tuple((Tensor if isinstance(t, CacheTensor) else type(t), t.device) for t in flat.tensors)
        sizes = None if modes.train else self._sizes_of(call, flat)
        is_own = sizes is not None and self._is_own(module, call, flat, modes)  # only templates ask
        request = _Request(call, flat, (modes, kinds, _state(module, forward)), sizes, is_own)
        prepared = self._find(module, request)
        # One rank's guards may see a change that another's do not, such as in a global that it logs to.
        while (seed := self._agree(prepared, request)) is None or prepared is None:
            request = request._replace(is_own=self._is_own(module, call, flat, modes))
            prepared = self._prepare(request, self._step(module, forward, call, modes))
        return prepared, seed

    def _is_own(self, module: nn.Module, call: Call, flat: Flat, modes: Modes) -> bool:
        shapes = Counter(tuple(tensor.shape) for tensor in flat.tensors if not tensor.is_nested)
        if self._terms is None or not shapes <= Counter(self._terms.sizes):
            return False
        key = call_key(module, named_call(module, *call), modes)
        return (key.family, key.sizes) == (self._terms.call, self._terms.sizes)

    def _sizes_of(self, call: Call, flat: Flat) -> CallSizes | None:
        sizes = sizes_of(flat)
        if sizes and self._setting.per_rank_batch:
            # A template takes the batch to be in the same tensors at all sizes.
            return sizes if all(own == (t.ndim > 0) for own, t in _batched(call)) else None
        return sizes

    def _agree(self, prepared: Prepared | None, request: _Request) -> int | None:
        if prepared is None:
            return agree_on_call(self._comm, self._comm.device, None, (), 0)
        seed = int(torch.randint(_SEEDS, (), device="cpu")) if prepared.is_random else 0
        if self._setting.per_rank_batch:
            common = [tensor for is_own, tensor in _batched(request.call) if not is_own]
        else:
            common = [tensor for tensor in request.flat.tensors if not isinstance(tensor, CacheTensor)]
        return agree_on_call(self._comm, self._comm.device, prepared.digest, common, seed)

    def _find(self, module: nn.Module, request: _Request) -> Prepared | None:
        call, flat, key, sizes, is_own = request
        exact = functools.cache(lambda: (signature(*call), key))

        def suits(prepared: Prepared) -> bool:
            if prepared.resizing:
                is_in_range = sizes is not None and not is_own and prepared.resize(flat, sizes)
                return is_in_range and prepared.key == key and prepared.exported.has_same_values(module)
            return prepared.key == exact() and prepared.exported.has_same_values(module)

        found = self._prepared.find(suits)
        if found and found.resizing and found.resizing.live.values != found.resizing.resizer.first:
            self._family(sizes).unused = 0
        return found

    def _family(self, sizes: CallSizes | None) -> _Family:
        key = sizes and sizes.family
        return self._families.find(lambda family: family.key == key) or self._families.add(_Family(key))

    def _step(self, module: nn.Module, forward: Callable[..., Any], call: Call, modes: Modes) -> Step:
        """The optimizer is left out: the weights stay where they are, so its share of the budget is known."""
        bare = Unwrapping().bare(module, forward, sharded=True)
        accumulate = self._accumulate if modes.train else 1
        return StepAsCalled(
            bare, *call, modes.train, self._loss, None, accumulate, modes.autocast, self._device
        )

    def _prepare(self, request: _Request, step: Step) -> Prepared:
        together(lambda: self._check(step), self._comm.groups)
        if step.train and _has_past(request.flat):
            self._warn(
                "With gradients on, a sharded model gathers its KV cache and plans again for each length. "
                "Decode under torch.no_grad()."
            )
        args, kwargs = without_cache_values(request.call)
        step = dataclasses.replace(step, args=args, kwargs=kwargs)
        prepared = self._for_a_range(request, step) or self._for_one_call(request, step)
        if prepared.exported.hooked:
            self._warn(
                f"Module {prepared.exported.hooked[0]!r} has a forward hook. A sharded model repeats what "
                "the hook computes, but does not call it."
            )
        gc.collect()  # what planning copied of the inputs must not count against this call
        return self._prepared.add(prepared)

    def _for_one_call(self, request: _Request, step: Step) -> Prepared:
        problem, _ = together(lambda: self._problem(self._capture(step, request.is_own)), self._comm.groups)
        agree_on_call(self._comm, self._comm.device, problem.capture.digest, (), 0)
        schedule = self.schedule
        if problem.assignment(schedule, self._dims) is None:
            if request.is_own:
                self._warn(
                    "The plan's schedule does not suit the graph of its own call here, so the model plans "
                    "again. The budget holds, but the collectives and the time may not be those printed. "
                    "The model's code or settings, or a library's version, differ from where it was planned."
                )
            schedule = self._on_the_first(lambda: self._planned(problem))
        key = signature(*request.call), request.key
        return Prepared(key, problem, self._assignment(problem, schedule), self._comm)

    def _capture(self, step: Step, is_own: bool) -> Capture:
        capture = Capture(step, self._setting, self._comm.device)
        if is_own and capture.digest != self.schedule.graph:
            with contextlib.suppress(ExportError):
                as_planned = capture_as_on_a_cpu(step, self._setting, self._comm.device)
                return as_planned if as_planned.digest == self.schedule.graph else capture
        return capture

    def _for_a_range(self, request: _Request, step: Step) -> Prepared | None:
        """Return a program for a range of sizes, if this kind of call has come with other sizes before."""
        sizes, family = request.sizes, self._family(request.sizes)
        if sizes and sizes not in family.calls:
            family.calls.append(sizes)
        if not self._on_all(len(family.calls) > 1 and not request.is_own) or sizes is None:
            return None
        agree_on_call(self._comm, self._comm.device, repr(sizes.numbers), (), 0)
        prepared, reason = None, family.refusal or "its code takes another branch for each size"
        known = self._prepared.find(lambda each: _holds_for(each, request, step.model))
        known = known if self._on_all(known is not None) else None
        if known or self._on_all(family.unused < _MOST_UNUSED_TEMPLATES):
            try:
                prepared = self._resizable(request, sizes, known, step)
                reason = "no plan for a range of sizes keeps the budget"
            except ExportError as error:
                family.refusal = reason = str(error).splitlines()[0].rstrip(".")
                family.unused += _WEIGHT_OF_A_REFUSAL  # it may hold for these sizes only
        if prepared:
            family.misses = 0
            return prepared if self._on_all(prepared.resize(request.flat, sizes)) else None
        family.misses += 1
        if family.misses == _MISSES_BEFORE_A_WARNING:
            name = type(step.model).__name__
            self._warn(f"The sharded {name} plans again for each size, which takes seconds: {reason}.")
        return None

    def _resizable(
        self, request: _Request, sizes: CallSizes, known: Prepared | None, step: Step
    ) -> Prepared | None:
        """Extend the range of a `known` program, or else export a template and plan it."""
        comm, family, old = self._comm, self._family(sizes), known.resizing if known else None
        if old:
            family.unused, resizer = 0, old.resizer
        else:
            family.unused += 1
            labels = self._on_the_first(lambda: labels_of(family.calls))
            resizer, _ = together(
                lambda: resizer_for(step, sizes, labels, self._setting, comm.device), comm.groups
            )
        values, reached = resizer.values_in(sizes) or {}, old.range if old else None
        found = self._on_the_first(
            lambda: range_around(resizer, values, reached, self._replanning(), self._dims)
        )
        if found is None:
            return None
        if old and found.schedule == old.range.schedule:
            old.range = found
            return known
        problem, _ = together(lambda: self._problem(resizer.capture(found.solved_at)), comm.groups)
        resizing = Resizing(resizer, found, LiveSizes())
        return Prepared(request.key, problem, self._assignment(problem, found.schedule), comm, resizing)

    def _on_all(self, holds: bool) -> bool:
        """The ranks must take the same way, whatever each one's guards and history say."""
        return all(gathered(holds, self._comm.groups))

    def _on_the_first(self, work: Callable[[], Result]) -> Result:
        """A solver that stops at a time limit may not give all ranks the same answer."""
        is_first = not any(self._comm.rank.coordinates)
        result: Result = together(lambda: work() if is_first else None, self._comm.groups, share=True)[1][0]
        return result

    def _warn(self, text: str) -> None:
        if not any(self._comm.rank.coordinates):
            warnings.warn(text, stacklevel=3)

    def _problem(self, capture: Capture) -> Problem:
        require_plain(capture.step.model)
        return Problem(capture, self._setting)

    def _assignment(self, problem: Problem, schedule: Schedule) -> Assignment:
        assignment = problem.assignment(schedule, self._dims)
        if not self._on_all(assignment is not None) or assignment is None:
            raise PlanError(
                "The ranks have different rules for this model's ops. Run the same versions on all."
            )
        return assignment

    def _check(self, step: Step) -> None:
        for name, parameter in sharded_parameters(step.model).items():
            planned = self._comm.device_mesh, placements_of(self._dims.get(name, ()))
            if not isinstance(parameter, DTensor) or (parameter.device_mesh, parameter.placements) != planned:
                raise PlanError(
                    f"Parameter {name!r} is not placed as the plan says. Change a model before sharding it."
                )
        for name, tensor in (*step.model.named_parameters(), *step.model.named_buffers()):
            if tensor.is_meta:
                raise PlanError(
                    f"{name!r} is still on `meta`. Pass checkpoint= to `apply`, or give it a real model."
                )
        for tensor in flatten((step.args, step.kwargs)).tensors:
            if _is_spread(tensor) or (tensor.ndim and tensor.device != self._comm.device):
                found = "a DTensor" if _is_spread(tensor) else f"one on {tensor.device}"
                raise PlanError(f"A sharded model takes plain tensors on {self._comm.device}, not {found}.")

    def _replanning(self) -> Setting:
        setting = self._setting
        budget = setting.budget and max(setting.budget - self._elsewhere, 1)
        return dataclasses.replace(
            setting, budget=budget, time_limit=min(setting.time_limit, _LONGEST_REPLAN)
        )

    def _planned(self, problem: Problem) -> Schedule:
        try:
            best = best_proposal(problem.capture, [self._replanning()], self._dims, Optimizer())
        except BudgetError as error:
            minimum = error.minimum + self._elsewhere
            raise BudgetError(
                f"With its weights placed as they are, this model needs {minimum:,} bytes on a rank for "
                f"{describe_call(problem.step)}, and its budget is {self._setting.budget:,}. "
                "Plan for this call.",
                minimum,
            ) from None
        return best.problem.schedule(best.assignment)


class _PartRuntime(_RankRuntime):
    """The runtime of a submodule that is called from outside the model's `forward`."""

    def __call__(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors = flatten((args, kwargs)).tensors
        if not tensors or any(map(_is_spread, tensors)):
            return forward(*args, **kwargs)  # It works on weights alone, as a parametrization does.
        return super().__call__(module, forward, args, kwargs)


def _is_spread(tensor: Tensor) -> bool:
    """Whether it is a DTensor, but for those of a KV cache."""
    return isinstance(tensor, DTensor) and not isinstance(tensor, CacheTensor)


def _has_past(call: Flat) -> bool:
    return any(call.tensors[index].ndim > 1 for index in held_in_caches(call.structure))


def _batched(call: Call) -> Iterator[tuple[bool, Tensor]]:
    return zip(batch_of(call), flatten(call).tensors, strict=True)


def _holds_for(prepared: Prepared, request: _Request, model: nn.Module) -> bool:
    """Whether the program's template holds for the call, even if its range ends before."""
    if not (prepared.resizing and request.sizes and prepared.key == request.key):
        return False
    return prepared.resizing.resizer.values_in(
        request.sizes
    ) is not None and prepared.exported.has_same_values(model)


def _state(module: nn.Module, forward: Forward) -> Hashable:
    """Return all that a program depends on in the model."""
    modules = list(module.modules())
    hooks = tuple((hook_numbers(each), has_backward_hooks(each)) for each in modules[1:])
    placements = tuple(
        (getattr(weight, "placements", None), weight.is_meta) for weight in module.parameters()
    )
    return describe(module, forward=forward), hooks, placements, bytes(each.training for each in modules)
