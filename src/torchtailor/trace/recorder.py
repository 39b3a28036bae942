"""Writes down every op of a step: its cost, its module, and the memory that it takes and gives back."""

import contextlib
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchtailor._torch import checks
from torchtailor._torch.autograd import (
    could_be_summed_into,
    feeds_one_input_twice,
    node_number,
    own_saving_hooks,
    running_node,
)
from torchtailor._torch.costs import kernel_settings
from torchtailor._torch.dispatch import current_handler, op_interceptor, unintercepted
from torchtailor._torch.patching import patched
from torchtailor._torch.schema import Op, returns
from torchtailor._torch.storage import dense_parts, storage_key, version
from torchtailor.hardware.devices import Device
from torchtailor.ops.call import Call, tensors_in
from torchtailor.ops.cost import Counts, count
from torchtailor.ops.custom import CUSTOM_RULES
from torchtailor.ops.timing import OpTime, op_time
from torchtailor.ops.traits import traits_of
from torchtailor.records.profile import Bound, Phase, Shape, Traffic
from torchtailor.trace.attribution import Attribution, Scope
from torchtailor.trace.irregular import as_rules_see, is_regular
from torchtailor.trace.layout import signature
from torchtailor.trace.ledger import Block, Kind, Ledger
from torchtailor.trace.reading import needs_values
from torchtailor.trace.streams import Streams
from torchtailor.trace.weight_uses import WeightUse

aten = torch.ops.aten
_MOST_MEMOISED = 20_000


class Runner(Protocol):
    """Gives ops their results, with or without data. `inputs` are the call's tensors, in order."""

    def admit(self, call: Call, inputs: list[Tensor]) -> Call:
        """The call to run in place of this one."""

    def lift(self, tensor: Tensor) -> Tensor:
        """Take in a tensor that was made from Python data."""

    def run(self, call: Call, inputs: list[Tensor], key: Hashable) -> Any:
        """Calls with equal keys differ only in their tensors' values."""


@dataclass(frozen=True, slots=True)
class OpFacts:
    """What all calls with one signature have in common."""

    name: str
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    dtype: str
    counts: Counts
    time: OpTime
    traffic: Traffic | None = None


class TracedOp(NamedTuple):
    facts: OpFacts
    scope: Scope
    phase: Phase
    events: int
    """How many of the ledger's events had happened when its memory was highest."""


def rule_settings() -> Hashable:
    """All that an op's facts depend on, other than its call and the device."""
    return kernel_settings(), tuple((op, *formulas.items()) for op, formulas in CUSTOM_RULES.items())


class Recorder:
    def __init__(self, model: nn.Module, device: Device, ledger: Ledger, runner: Runner) -> None:
        checks.op_interceptor()
        checks.autograd_nodes()
        self.device = device
        self.ledger = ledger
        own = id(self)  # not `self`: that cycle would keep the model alive until the next collection
        self.attribution = Attribution(model, lambda: id(current_handler()) == own)
        self.ops: list[TracedOp] = []
        self.offloaded: dict[Block, Scope] = {}
        self.weight_uses: dict[int, WeightUse] = defaultdict(WeightUse)
        """By the storage's key."""
        self.locals: dict[Hashable, Any] = {}
        """What a wrapper keeps for this trace, as it would for a thread in a real run."""
        ops = self.ops
        self.streams = Streams(lambda start: [op.facts.time.busy for op in ops[start:]])
        self.communicate: Callable[[Call], Any] | None = None
        """In an estimate, books the collective that has just been noted, and gives its result."""
        self.phase: Phase = "forward"
        """Of the ops that run outside autograd's engine."""
        self.failure: tuple[BaseException, Op, Scope] | None = None
        """The last exception that an op raised."""
        self.is_skipping = False
        """While set, ops return undefined tensors. Some nodes call their op even without a gradient."""
        self._runner = runner
        self._facts: dict[Hashable, OpFacts] = {}
        self._site: tuple[Scope, Phase]
        """Of the op that is running."""
        self._padded_length = 0
        self._node_number = self._node_first_op = -1

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with op_interceptor(self), self.attribution.hooked():
            yield

    @contextlib.contextmanager
    def noting_optimizers(self, notify: Callable[[Optimizer, bool], None]) -> Iterator[None]:
        """Steps are the `optimizer` phase, even inside a module. `notify(optimizer, is_entering)` follows."""
        around: list[Phase] = []

        def before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            if current_handler() is not self:
                return None
            around.append(self.phase)
            self.phase = "optimizer"
            notify(optimizer, True)
            if callable(closure := kwargs.get("closure")):
                return args, {**kwargs, "closure": self._as_forward(closure)}
            if len(args) == 2 and isinstance(
                args[1], (types.FunctionType, types.MethodType, functools.partial)
            ):
                return (args[0], self._as_forward(args[1])), kwargs
            return None

        def after(optimizer: Optimizer, *_: object) -> None:
            if current_handler() is self:
                self.phase = around.pop() if around else self.phase
                notify(optimizer, False)

        with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
            yield

    def _as_forward(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(closure)
        def run(*args: Any, **kwargs: Any) -> Any:
            self.phase = "forward"
            try:
                return closure(*args, **kwargs)
            finally:
                self.phase = "optimizer"

        return run

    @contextlib.contextmanager
    def noting_saved_tensors(self) -> Iterator[None]:
        """Keep `Block.savers` up to date."""
        with own_saving_hooks(self._pack, _Saved.unpack):
            yield

    def noting_generator_states(self) -> contextlib.AbstractContextManager[None]:
        """`torch.utils.checkpoint` holds one for each call. No op makes it, and it is in a CPU's memory."""

        def noting(get_state: Callable[[], Tensor]) -> Tensor:
            state = get_state()
            if self.device.backend == "cpu":
                scope = self.attribution.locate(running_node())[0]
                self.ledger.allocate(state.untyped_storage(), "temporary", scope, max(len(self.ops) - 1, 0))
            return state

        return patched(torch, "get_rng_state", noting)

    @contextlib.contextmanager
    def off_the_record(self, kind: Kind) -> Iterator[None]:
        """For work that a steady state has behind it. What it leaves alive is there from the start."""
        ops, events, calls = len(self.ops), len(self.ledger.events), self.attribution.calls.copy()
        moves, uses, self.weight_uses = len(self.ledger.off_device), self.weight_uses, defaultdict(WeightUse)
        yield
        del self.ops[ops:]
        self.attribution.calls, self.weight_uses = calls, uses
        self.streams.restart()
        self.ledger.settle_off_device(moves)
        self.ledger.settle(events, kind)

    def wait(self, name: str, nbytes: int, until: float, bound: Bound = "bandwidth") -> None:
        """Note that the compute stream waits for so many bytes, which another has moved by that time."""
        seconds = max(until - self.streams.now, 0)
        time = OpTime(seconds, bound, slack=seconds * (self.device.backend == "cuda"), busy_bound=bound)
        facts, node = OpFacts(name, ((nbytes,),), (), "uint8", Counts(0, 0, 0, "copy"), time), running_node()
        phase = self.phase if node is None else "backward"
        self.ops.append(TracedOp(facts, self.attribution.locate(node)[0], phase, len(self.ledger.events)))

    def spend_in_python(self, seconds: float) -> None:
        if seconds:
            self.wait("python", 0, self.streams.now + seconds, "launch")

    def blocks_of(self, tensors: Iterable[Tensor], kind: Kind = "inputs") -> list[Block]:
        """Those that the ledger has not met are older than the step, and of this kind."""
        with unintercepted():
            return [self.ledger.use(part.untyped_storage(), kind) for t in tensors for part in dense_parts(t)]

    def __call__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        if traits.is_marker:
            return op(*args, **kwargs)
        if self.is_skipping:
            return (None,) * len(returns(op)) if len(returns(op)) > 1 else None
        node = running_node()
        in_backward = node is not None
        scope, in_forward_code = self.attribution.locate(node)
        phase: Phase = "backward" if in_backward else self.phase
        self._site = scope, phase
        if in_backward:
            self._follow(node)
        inputs: list[Tensor] = []
        key = (
            op,
            signature(args, inputs),
            signature(kwargs.values(), inputs) if kwargs else (),
            torch.is_grad_enabled(),
            # Autocast also catches the ops inside another library's kernel.
            op.namespace != "aten" and torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            *kwargs,
        )
        call = Call(op, args, kwargs, None, self.device.backend, None, self.device)
        # A write to a sparse tensor replaces its parts, and needs the old ones until it is done.
        former = [dense_parts(tensor) for tensor in inputs if tensor.is_sparse] if traits.written else None
        try:
            call, result = self._run(call, inputs, key)
            call.result = result
            facts = self._facts.get(key) or self._learn(call, key)
        except Exception as error:
            self.failure = error, op, scope
            raise
        if not traits.is_view or op is aten.lift_fresh.default or _is_sparse(result):
            is_activation = in_forward_code and (in_backward or phase == "forward")
            self._allocate(call, "activations" if is_activation else "temporary", scope)
        if op is aten.add.Tensor and not in_forward_code:
            self._credit_in_place_sum(call, node)
        events = len(self.ledger.events)
        if facts.counts.workspace:
            self.ledger.borrow(facts.counts.workspace, scope, len(self.ops))
            events += 1
        self.ops.append(TracedOp(facts, scope, phase, events))
        del former
        if traits.exchange and self.communicate:
            return self.communicate(call)
        return _returned(result, call, args, traits.written)

    def _follow(self, node: Any) -> None:
        self.ledger.withdraw_reuse()
        if (number := node_number(node)) != self._node_number:
            self._node_number, self._node_first_op = number, len(self.ops)

    def _credit_in_place_sum(self, call: Call, node: Any) -> None:
        """Autograd adds a second gradient into the first if nothing else refers to the first's storage.

        The ledger does refer to it, so the sum came out of place: book it as it would have been.
        """
        first, total = call[0], call.result
        if not (isinstance(first, Tensor) and is_regular(first) and first.nbytes == total.nbytes):
            return
        block = self.ledger.use(first.untyped_storage())
        # A sum of what this very node made is, as a rule, a term of its formula.
        is_earlier = block.op is not None and block.op < self._node_first_op
        if (is_earlier or feeds_one_input_twice(node)) and could_be_summed_into(first):
            self.ledger.offer_reuse(block, total.untyped_storage())

    def _run(self, call: Call, inputs: list[Tensor], key: Hashable) -> tuple[Call, Any]:
        if call.op is aten.lift_fresh.default:
            return call, self._runner.lift(inputs[0])
        admitted = self._runner.admit(call, inputs)
        if admitted is not call:
            inputs = admitted.inputs
        self._use(admitted, inputs)
        return admitted, self._runner.run(admitted, inputs, key)

    def _use(self, call: Call, inputs: list[Tensor]) -> None:
        """Note the inputs in a frame that no failing op's traceback has: a ghost's storage has no `repr`."""
        written = None
        for storage in _storages(inputs):
            block = self.ledger.use(storage)
            if block.kind == "parameters" and not (traits := traits_of(call.op)).is_view:
                if written is None:  # once, since an optimizer's op has every weight
                    written = set(_storages(tensors_in([call[position] for position in traits.written])))
                use = self.weight_uses[storage_key(storage)]
                use.note(*self._site, len(self.ops), is_written=storage in written, is_here=block.is_alive)

    def _allocate(self, call: Call, kind: Kind, scope: Scope) -> None:
        for storage in _storages(tensors_in(call.result)):
            self.ledger.allocate(storage, kind, scope, len(self.ops))

    def _learn(self, call: Call, key: Hashable) -> OpFacts:
        traits = traits_of(call.op)
        irregular = [tensor for tensor in (*call.inputs, *call.outputs) if not is_regular(tensor)]
        if call.op is aten._nested_tensor_from_mask.default:
            self._padded_length = call[0].shape[1]
        original, call = call, as_rules_see(call, self._padded_length)
        is_sparse = any(not (tensor.is_nested or tensor.is_mkldnn) for tensor in irregular)
        counts = count(original if is_sparse else call)  # sparse tensors count by their stored elements
        typed = call.outputs or call.inputs
        facts = OpFacts(
            name=traits.name,
            input_shapes=tuple(tuple(tensor.shape) for tensor in call.inputs),
            output_shapes=tuple(tuple(tensor.shape) for tensor in call.outputs),
            dtype=str(typed[0].dtype).removeprefix("torch.") if typed else "",
            counts=counts,
            time=self._time(original if is_sparse else call, counts),
        )
        if not (irregular or (traits.reads_values and call.outputs and needs_values(call))):
            if len(self._facts) >= _MOST_MEMOISED:
                self._facts.clear()
            self._facts[key] = facts
        return facts

    def _time(self, call: Call, counts: Counts) -> OpTime:
        return op_time(call, counts, self.device)

    def _pack(self, tensor: Tensor) -> "_Saved":
        with unintercepted():
            # Detached, or a saved output and its node would keep each other alive.
            kept = tensor.detach()
            blocks = [block for part in dense_parts(kept) if (block := self._block_to_save(part))]
        scope = self.attribution.locate(running_node())[0]
        for block in blocks:
            if block.savers == 0:
                block.first_saver = scope
            block.savers += 1
        return _Saved(kept, blocks)

    def _block_to_save(self, tensor: Tensor) -> Block:
        if block := self.ledger.find(tensor.untyped_storage()):
            return block
        # Inputs are saved before the op runs, so this may be the first that we see of one.
        call = self._runner.admit(Call(aten.alias.default, (tensor,), {}), [tensor])
        return self.ledger.use(call[0].untyped_storage())


def same_scope() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Call it in a module's `forward`, and recompute that module inside its result."""
    recorder = current_handler()
    if type(recorder) is Recorder and (scope := recorder.attribution.innermost):
        return functools.partial(recorder.attribution.revisiting, scope)
    return contextlib.nullcontext


class _Saved:
    """Lives for as long as autograd keeps one tensor for backward."""

    __slots__ = ("blocks", "tensor", "version")

    def __init__(self, tensor: Tensor, blocks: list[Block]) -> None:
        self.tensor, self.blocks, self.version = tensor, blocks, version(tensor)

    def unpack(self) -> Tensor:
        # With hooks, autograd leaves this check to us.
        if version(self.tensor) != self.version:
            raise RuntimeError(
                f"a tensor of shape {list(self.tensor.shape)} that backward needs has been modified by an "
                "inplace operation"
            )
        return self.tensor

    def __del__(self) -> None:
        for block in self.blocks:
            block.savers -= 1


def _is_sparse(result: Any) -> bool:
    """A view of a sparse tensor, such as its transpose, may be a copy."""
    return isinstance(result, Tensor) and result.layout is not torch.strided


def _storages(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    try:
        return list(map(Tensor.untyped_storage, tensors))
    except NotImplementedError:  # one is sparse, or oneDNN's
        parts = ([t] if t.layout is torch.strided else dense_parts(t) for t in tensors)
        return [part.untyped_storage() for own in parts for part in own]


def _returned(result: Any, call: Call, args: tuple[Any, ...], written: tuple[int, ...]) -> Any:
    """An in-place op must return its very argument, even if the runner worked on a substitute."""
    return args[0] if written == (0,) and call.args is not args and result is call.args[0] else result
