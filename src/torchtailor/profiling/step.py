"""One step of a model, as every verb describes it."""

import contextlib
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtailor.errors import InputError
from torchtailor.hardware.devices import Device, resolve_device
from torchtailor.profiling.functions import StepFunction
from torchtailor.profiling.optimizers import OptimizerFactory as OptimizerFactory
from torchtailor.profiling.optimizers import optimizer_factory, optimizer_name
from torchtailor.records.budget import Entry, entry_names
from torchtailor.records.profile import StepSummary
from torchtailor.state.replicas import replicate
from torchtailor.state.snapshot import borrowed
from torchtailor.trace.nesting import named_tensors_inside, tensors_inside
from torchtailor.trace.world import World

Loss = Callable[[Any], Tensor]


Call = tuple[tuple[Any, ...], dict[str, Any]]


class Engine(Protocol):
    """Carries out the parts of a step: on ghosts for a trace, or for real under a clock."""

    device_type: str
    """Where the tensors are, for autocast."""

    @property
    def has_seen_optimizers(self) -> bool:
        """Whether the model has stepped optimizers of its own."""

    def micro_batches(self, count: int) -> Iterable[object]:
        return range(count)

    def differentiate(self, forward: Callable[[], Tensor | None]) -> None:
        """Run `forward`, and backward from the loss that it returns, if any."""

    def updating(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        """Return the context in which to take the optimizer's step."""


@dataclass(frozen=True)
class Step:
    """A function, `run`, with the state that it works on. `make_step` checks the arguments."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    train: bool
    loss: Loss
    optimizer: OptimizerFactory | None
    accumulate: int
    autocast: torch.dtype | None
    device: Device
    may_step_optimizers: bool = False
    """Whether the model may train itself. Such a step can be costed, but not planned."""
    entries: tuple[Entry, ...] | None = None
    """The modules that a function calls itself, once a trace has shown them."""
    assumptions: tuple[str, ...] = ()
    world: World | None = None

    def run(self, engine: Engine, call: Call, optimizer: Optimizer | None) -> None:
        """Take the step on these inputs, which stand in for its own. Gradients are left in place."""

        def loss() -> Tensor | None:
            return self.forward(call, engine.device_type, lambda: engine.has_seen_optimizers)[1]

        for _ in engine.micro_batches(self.accumulate):
            engine.differentiate(loss)
        if optimizer is not None:
            with engine.updating(optimizer):
                optimizer.step()

    def forward(
        self, call: Call, device_type: str, has_stepped: Callable[[], bool] = lambda: False
    ) -> tuple[Any, Tensor | None]:
        """Return the model's output, and the loss if there is one left to differentiate."""
        cast = torch.autocast(device_type, self.autocast) if self.autocast else contextlib.nullcontext()
        with torch.set_grad_enabled(self.train), cast:
            try:
                output = self.model(*call[0], **call[1])
            except RuntimeError as error:
                if self.train or not self.is_function or "does not require grad" not in str(error):
                    raise
                raise InputError(
                    "The function takes gradients, and ran under no_grad. Pass train=True."
                ) from error
            is_done = self.is_function or (has_stepped() and self._is_complete(output))
            return output, None if is_done or not self.train else self._scalar_loss(output)

    @property
    def is_function(self) -> bool:
        """Whether it is the user's own function, which does its own backward passes and updates."""
        return isinstance(self.model, StepFunction)

    @property
    def closure(self) -> Callable[..., Any]:
        """The user's callable, whose variables may hold more state than the model has."""
        return self.model.function if isinstance(self.model, StepFunction) else self.loss

    @property
    def entry_names(self) -> tuple[str, ...]:
        return entry_names(self.entries)

    @property
    def is_replicable(self) -> bool:
        """Whether a replica of its model is sure to run on the replica's modules."""
        return not self.is_function

    @property
    def warms_up(self) -> bool:
        """Whether it must run once to reach its steady state, in which its optimizers have theirs."""
        return self.is_function and self.train

    @property
    def reads_only_the_loss(self) -> bool:
        """Whether nobody could tell if the model returned nothing but its loss."""
        return False

    @contextlib.contextmanager
    def editable(self) -> Iterator["Step"]:
        """Give the same step, on modules that the block may hook and override.

        A function may reach its modules by any path, so it keeps them, and they are put back afterwards.
        """
        if self.is_function:
            with borrowed(self.model):
                yield self
        else:
            yield dataclasses.replace(self, model=replicate(self.model))

    def buffers(self) -> list[Tensor]:
        """Return the tensors beside the weights that last between steps, and so count even if unused."""
        others = self.model.plain_tensors() if isinstance(self.model, StepFunction) else ()
        return [*self.model.buffers(), *others]

    def argument_names(self) -> list[str]:
        return argument_names(self.model, len(self.args))

    def named_inputs(self) -> dict[str, Any]:
        return named_inputs(self.model, self.args, self.kwargs)

    def set_mode(self) -> None:
        """Put the model in this step's mode. One that is training already keeps its submodules' flags."""
        if not (self.is_function or (self.train and self.model.training)):
            with contextlib.suppress(NotImplementedError):  # an exported module has its mode built in
                self.model.train(self.train)

    def make_optimizer(self) -> Optimizer | None:
        if self.optimizer is None:
            return None
        optimizer = self.optimizer(
            [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        )
        if not callable(getattr(optimizer, "step", None)):
            raise InputError(f"optimizer= must return an optimizer, not {type(optimizer).__name__}.")
        require_one_step(optimizer)
        return optimizer

    def _is_complete(self, output: Any) -> bool:
        """Return whether a model that has stepped its own optimizers left nothing to differentiate."""
        is_bare = self.loss is default_loss and self.optimizer is None
        return is_bare and not any(tensor.requires_grad for tensor in tensors_inside(output))

    def _scalar_loss(self, output: Any) -> Tensor:
        loss = self.loss(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise InputError(
                f"The loss must be a tensor of one element, but is {found}. Pass a loss= that reduces it."
            )
        if not loss.requires_grad:
            raise InputError(
                "The loss depends on nothing that requires a gradient, so there is nothing to train."
            )
        return loss

    def summary(self, optimizer: Optimizer | None) -> StepSummary:
        named = self.named_inputs()
        return StepSummary(
            model=type(self.model).__name__,
            inputs=tuple(describe_input(name, tensor) for name, tensor in named_tensors_inside(named)),
            train=self.train,
            optimizer=optimizer_name(optimizer) if optimizer else None,
            accumulate=self.accumulate,
            autocast=dtype_name(self.autocast) if self.autocast else None,
            device=self.device.name,
            parallel=self.world.parallel if self.world else None,
        )


def argument_names(model: nn.Module, count: int) -> list[str]:
    """What `forward` calls each of that many positional inputs."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[index] if index < len(names) else f"args[{index}]" for index in range(count)]


def named_inputs(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(argument_names(model, len(args)), args, strict=True)) | kwargs


def require_one_step(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise InputError(
            "LBFGS runs the model a number of times that depends on the data: it has no one step."
        )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_input(name: str, tensor: Tensor) -> str:
    shape = "nested" if tensor.is_nested else "x".join(map(str, tensor.shape)) or "scalar"
    return f"{name}={shape}:{dtype_name(tensor.dtype)}"


def own_loss(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) else None


def default_loss(output: Any) -> Tensor:
    """The output's `loss` if it has one, else the sum of its floating-point tensors."""
    if (loss := own_loss(output)) is not None:
        return loss if loss.numel() == 1 else loss.sum()
    sums = [tensor.sum() for tensor in tensors_inside(output) if tensor.is_floating_point()]
    if not sums:
        raise InputError(
            f"The model's output ({type(output).__name__}) has no floating-point tensor. Pass loss=."
        )
    return sum(sums[1:], sums[0])


def make_step(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    train: bool = False,
    loss: Loss | None = None,
    optimizer: str | OptimizerFactory | None = None,
    accumulate: int = 1,
    autocast: torch.dtype | None = None,
    device: Any = None,
    may_step_optimizers: bool = False,
) -> Step:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if loss is not None and not callable(loss):
        raise InputError(f"loss must be a function from the model's output to a scalar, not {loss!r}.")
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise InputError(f"autocast must be None, torch.bfloat16 or torch.float16, not {autocast!r}.")
    micro_batches = _micro_batches(accumulate)
    if not train and (optimizer is not None or micro_batches > 1):
        raise InputError("optimizer and accumulate describe a training step. Add train=True.")
    positional, named = checked_inputs(args, kwargs)
    return Step(
        model=model,
        args=positional,
        kwargs=named,
        train=bool(train),
        loss=default_loss if loss is None else loss,
        optimizer=optimizer_factory(optimizer),
        accumulate=micro_batches,
        autocast=autocast,
        device=resolve_device(device, home_device([model], (positional, named))),
        may_step_optimizers=may_step_optimizers,
    )


def checked_inputs(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InputError(
            f"kwargs must be a dict, not {type(kwargs).__name__}. Positional inputs go in one tuple."
        )
    return _positional(args), dict(kwargs or {})


def _positional(args: Any) -> tuple[Any, ...]:
    if isinstance(args, (Tensor, nn.utils.rnn.PackedSequence)):
        return (args,)
    if isinstance(args, (tuple, list)):
        return tuple(args)
    hint = " To pass them by name, use kwargs=." if isinstance(args, Mapping) else ""
    raise InputError(f"args must be a tensor or a tuple of inputs, not {type(args).__name__}.{hint}")


def _micro_batches(accumulate: Any) -> int:
    with contextlib.suppress(TypeError):
        if operator.index(accumulate) >= 1:
            return int(accumulate)
    raise InputError(f"accumulate must be a whole number of at least 1, not {accumulate!r}.")


def home_device(modules: Iterable[nn.Module], inputs: Any) -> torch.device:
    """Where the step would run: any accelerator that holds a tensor of it, or else the CPU."""
    state = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    tensors = (*state, *tensors_inside(inputs))
    return next((t.device for t in tensors if t.device.type not in ("cpu", "meta")), torch.device("cpu"))
