"""A transformers `Trainer` as a step: its own `train` runs on a copy of it, as far as the first update."""

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtailor._torch.patching import patched, replaced
from torchtailor.errors import InputError
from torchtailor.hardware.devices import resolve_device
from torchtailor.profiling.accelerate_wrapper import accelerator_copy, as_if_wrapped, is_wrapped, unwrap
from torchtailor.profiling.functions import as_module
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.largest_batch import Batch, BatchOf, largest_batches
from torchtailor.profiling.step import Call, Engine, Step, default_loss, home_device
from torchtailor.records.profile import StepSummary
from torchtailor.state.closure_vars import is_installed
from torchtailor.state.replicas import replicate
from torchtailor.state.structure import build, flatten
from torchtailor.trace.values import is_ghost

CHECKPOINTING = "activation_checkpointing", "gradient_checkpointing"
"""The argument's names in releases of transformers, the newest first."""
_OVER = object()


def is_trainer(job: object) -> bool:
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(job, module.Trainer)


def trainer_state(trainer: Any) -> dict[str, Any]:
    """Return a trainer's modules by attribute: its model first, and then a reference model or a loss."""
    args, accelerator = trainer.args, trainer.accelerator
    if accelerator.num_processes > 1 or args.n_gpu > 1 or trainer.is_deepspeed_enabled:
        raise InputError(
            "This trainer runs on several devices or on DeepSpeed, and only one device's step is supported. "
            "Start the script as a single process, with one GPU in CUDA_VISIBLE_DEVICES."
        )
    if trainer.model_init is not None:
        raise InputError(
            "This trainer has a model_init, so train() will build another model. Give it model= instead."
        )
    others = {name: value for name, value in vars(trainer).items() if _is_modules(value)}
    others.pop("model_wrapped", None)
    return {"model": trainer.model} | others


def memory_settings(trainer: Any) -> tuple[str, ...]:
    """Return the training arguments that a plan rests on, and that no call of a module shows."""
    args = trainer.args
    names = ["bf16", "fp16", "label_smoothing_factor"]
    names += [name for name in CHECKPOINTING if hasattr(args, name)][:1]
    optimizer = f"optim={getattr(args.optim, 'value', args.optim)}"
    accumulation = f"gradient_accumulation_steps{'>' if args.gradient_accumulation_steps > 1 else '='}1"
    return *(f"{name}={getattr(args, name)}" for name in names), optimizer, accumulation


def _is_modules(value: object) -> bool:
    members = value.values() if type(value) is dict else [value]
    return any(isinstance(member, nn.Module) for member in members)


@dataclass(frozen=True)
class TrainerStep(Step):
    """Its `kwargs` are one micro-batch, and its model's `trainer` is a copy that a trace may change."""

    batch_of: BatchOf = field(kw_only=True)
    sources: tuple[BatchOf, ...] = ()
    """The batches that may cost most, such as one for each data set. `batch_of` is the costliest."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Training arguments to try in place of the trainer's own."""
    own_settings: tuple[str, ...] = ()
    said: set[str] = field(default_factory=set)

    @property
    def trainer(self) -> Any:
        return vars(self.model)["trainer"]

    @property
    def is_replicable(self) -> bool:
        return True

    @property
    def warms_up(self) -> bool:
        return False

    @property
    def reads_only_the_loss(self) -> bool:
        base, own = sys.modules["transformers.trainer"].Trainer, self.trainer
        methods = (getattr(own, name) for name in ("compute_loss", "training_step"))
        is_stock = all(getattr(each, "__func__", None) is getattr(base, each.__name__, 0) for each in methods)
        return is_stock and own.label_smoother is None and own.compute_loss_func is None

    def others(self) -> Iterator["TrainerStep"]:
        """Yield the step on each of the other `sources`, which may have other columns and another loss."""
        size = self.trainer.args.per_device_train_batch_size
        for source in self.sources:
            if source is not self.batch_of:
                yield dataclasses.replace(self, kwargs=source(size), batch_of=source)

    def unwrapped(self) -> "TrainerStep":
        """Return the step on a model that has not been prepared for mixed precision, which `run` does."""
        if not is_wrapped(self.trainer):
            return self
        step = dataclasses.replace(self, model=replicate(self.model))
        unwrap(step.trainer)
        return step

    def run(self, engine: Engine, call: Call, optimizer: Optimizer | None) -> None:
        trainer = self.trainer
        vars(trainer.args).update(self.settings, gradient_accumulation_steps=self.accumulate)
        batches = [call[1], *(_cloned(call[1]) for _ in range(self.accumulate - 1))]
        prefetched = _cloned(call[1]) if self.device.backend == "cpu" else None  # by the loader, on the host
        with contextlib.ExitStack() as stack, contextlib.suppress(_Updated), torch.enable_grad():
            micro_batches = _MicroBatches(self, engine, trainer.training_step, stack)
            replacements: list[tuple[object, str, object]] = [
                (trainer, "get_train_dataloader", lambda: batches),
                (trainer, "training_step", micro_batches),
                (trainer, "create_optimizer", functools.partial(_optimizer_by, trainer.create_optimizer)),
                (trainer.accelerator, "free_memory", lambda *objects: objects),  # it collects garbage
                (trainer.callback_handler, "on_step_end", _stop),
            ]
            if self.autocast and not trainer.accelerator.native_amp:  # this machine lacks the precision
                stack.enter_context(as_if_wrapped(trainer, engine.device_type, self.autocast))
            for holder, name, value in replacements:
                stack.enter_context(replaced(holder, name, value))
            stack.enter_context(_own_overrides(trainer))
            stack.enter_context(_said_once(self.said))
            # A subclass's `train` may save or publish the model.
            sys.modules["transformers.trainer"].Trainer.train(trainer)
        del prefetched
        trainer.neftune_noise_alpha = None  # its hook is still there for a further run

    def summary(self, optimizer: Optimizer | None) -> StepSummary:
        made = getattr(self.trainer.optimizer, "optimizer", self.trainer.optimizer)
        return dataclasses.replace(super().summary(None), optimizer=made and type(made).__name__)


class _Updated(Exception):
    """The trainer has taken its step, and is about to log, evaluate and save."""


def _stop(*_: object) -> None:
    raise _Updated


def _optimizer_by(create: Callable[..., Optimizer], *args: Any, **kwargs: Any) -> Optimizer:
    """For an 8-bit optimizer, the trainer tells weights apart by address, which a ghost lacks."""

    def address(proceed: Callable[[Tensor], int], tensor: Tensor) -> int:
        return id(tensor) if is_ghost(tensor) else proceed(tensor)

    with patched(Tensor, "data_ptr", address):
        return create(*args, **kwargs)


@contextlib.contextmanager
def _own_overrides(trainer: Any) -> Iterator[None]:
    """Undo what the trainer tells bitsandbytes of its embeddings, which holds for the whole process."""
    is_used = "bit" in trainer.args.optim or "bitsandbytes" in sys.modules
    if not (is_used and importlib.util.find_spec("bitsandbytes")):
        yield
        return
    manager = importlib.import_module("bitsandbytes.optim").GlobalOptimManager.get_instance()
    with contextlib.ExitStack() as stack:
        for name, value in list(vars(manager).items()):
            stack.enter_context(replaced(manager, name, copy.copy(value)))
        yield


@contextlib.contextmanager
def _said_once(said: set[str]) -> Iterator[None]:
    """Keep transformers from repeating its warnings in each of a search's traces."""
    before = said.copy()

    def is_new(record: logging.LogRecord) -> bool:
        said.add(record.getMessage())
        return record.getMessage() not in before

    with contextlib.ExitStack() as stack:
        for handler in logging.getLogger("transformers").handlers:
            handler.addFilter(is_new)
            stack.callback(handler.removeFilter, is_new)
        yield


class _MicroBatches:
    """Stands for `training_step`, and tells an engine which part of the step the trainer has reached."""

    def __init__(
        self, step: TrainerStep, engine: Engine, own: Callable[..., Tensor], rest: contextlib.ExitStack
    ) -> None:
        self._step, self._engine, self._own, self._rest = step, engine, own, rest
        self._turns, self._left = iter(engine.micro_batches(step.accumulate)), step.accumulate
        self._loss: Tensor

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        def take() -> None:
            self._loss = self._step.model(functools.partial(self._own, *args, **kwargs))

        if next(self._turns, _OVER) is not _OVER:  # a trace lets one stand for many
            self._engine.differentiate(take)
        self._left -= 1
        if not self._left:
            next(self._turns, _OVER)
            self._rest.enter_context(self._engine.updating(self._step.trainer.optimizer.optimizer))
        return self._loss


def _cloned(batch: dict[str, Any]) -> Any:
    """A trainer fetches all of an update's micro-batches before it runs the first."""
    flat = flatten(batch)
    return build(flat.structure, [tensor.clone() for tensor in flat.tensors])[0]


def _with_fewer_rows(batch: Batch, size: int, fewer: int) -> Batch:
    """Return a share of each tensor's rows. An example may have several, as a pair of answers does."""
    flat = flatten(batch)
    tensors = [
        t.unflatten(0, (-1, size))[:, -fewer:].flatten(0, 1)
        if t.dim() and len(t) and not len(t) % size
        else t
        for t in flat.tensors
    ]
    return batch if fewer == size else build(flat.structure, tensors)[0]


def _call(work: Callable[[], Tensor]) -> Tensor:
    return work()


def trainer_step(trainer: Any, args: Any, kwargs: Mapping[str, Any] | None, device: Any) -> TrainerStep:
    holder = as_module(_call, trainer_state(trainer), type(trainer).__name__)
    given = kwargs or (args[0] if isinstance(args, (tuple, list)) and len(args) == 1 else args)
    assumptions: list[str] = []
    sources: list[BatchOf]
    size = trainer.args.per_device_train_batch_size
    accumulate = trainer.args.gradient_accumulation_steps
    if isinstance(given, Mapping) and given and not (kwargs and args):
        sources = [functools.partial(_with_fewer_rows, dict(given), size)]
    elif isinstance(given, (tuple, list)) and not given:
        sources, count, assumptions = largest_batches(_copy_of(trainer))
        accumulate = min(accumulate, count or accumulate)  # an epoch ends with an update
    else:
        raise InputError("A trainer takes one batch as its collator gives it, a dict of tensors, or nothing.")
    own = [type(each) for each in trainer.callback_handler.callbacks]
    if names := [kind.__name__ for kind in own if not is_installed(kind.__module__)]:
        assumptions.append(f"Callbacks do not run, so what {', '.join(names)} may allocate is left out.")
    vars(holder)["trainer"] = stand_in = _copy_of(trainer)
    stand_in.train_dataset = stand_in.eval_dataset = None  # a trace walks all that it can reach
    target = resolve_device(device, home_device([holder], ()))
    is_mixed = trainer.accelerator.native_amp or target.backend != "cpu"
    precision = torch.bfloat16 if trainer.args.bf16 else torch.float16 if trainer.args.fp16 else None
    step = TrainerStep(
        model=holder,
        args=(),
        kwargs=sources[0](size),
        batch_of=sources[0],
        sources=tuple(sources),
        own_settings=memory_settings(trainer),
        train=True,
        loss=default_loss,
        optimizer=None,
        accumulate=accumulate,
        autocast=precision if is_mixed else None,
        device=target,
        may_step_optimizers=True,
        assumptions=tuple(assumptions),
    )
    if len(sources) == 1:
        return step
    return max((step, *step.others()), key=lambda each: max(trace_step(each).ledger.levels()))


def _copy_of(trainer: Any) -> Any:
    """Return a trainer on the same model that reports to nobody, and has no batches in flight."""
    stand_in = copy.copy(trainer)
    for name, value in vars(trainer).items():
        if isinstance(value, MethodType) and value.__self__ is trainer:
            setattr(stand_in, name, MethodType(value.__func__, stand_in))
    stand_in.args, stand_in.callback_handler = copy.copy(trainer.args), copy.copy(trainer.callback_handler)
    vars(stand_in.args).update(eval_on_start=False, auto_find_batch_size=False)
    vars(stand_in.callback_handler).update(callbacks=[], train_dataloader=None, eval_dataloader=None)
    stand_in.accelerator = accelerator_copy(trainer)
    return stand_in
