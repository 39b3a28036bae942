"""Runs one step on ghosts, and leaves the model as it was."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtailor._torch.autograd import has_gradient_hooks, running_node
from torchtailor._torch.dispatch import unintercepted
from torchtailor._torch.patching import around_backward, raw_reads_guarded
from torchtailor._torch.storage import dense_parts, sparse_coo, storage_key
from torchtailor.errors import InputError, TraceError, UnsupportedTorchError
from torchtailor.ops.call import tensors_in
from torchtailor.profiling.gpu_memory import place_on_gpu, state_on_host
from torchtailor.profiling.isolation import isolated
from torchtailor.profiling.real_run import fully_sharded
from torchtailor.profiling.steady_state import Training, doubts
from torchtailor.profiling.step import Engine, Step, require_one_step
from torchtailor.profiling.summary import Trace, describe_modules
from torchtailor.state.quantized import own_weights, weight_tensors
from torchtailor.trace import values
from torchtailor.trace.attribution import Scope
from torchtailor.trace.bitsandbytes import bitsandbytes_as_on, repacks_weights
from torchtailor.trace.choices import Choices, Cost, Failure, costliest
from torchtailor.trace.cuda import as_on
from torchtailor.trace.failures import explain, failure_of
from torchtailor.trace.folding import counted
from torchtailor.trace.ghosts import Ghosts
from torchtailor.trace.guesses import HIGHEST_DRAW, KEPT_LAYERS, LOWEST_DRAW
from torchtailor.trace.ledger import Block, Ledger
from torchtailor.trace.nesting import tensors_inside
from torchtailor.trace.outside import Outside
from torchtailor.trace.recorder import Recorder
from torchtailor.trace.repeats import Irregular, Repeats
from torchtailor.trace.respellings import respelt
from torchtailor.trace.saved import bytes_in
from torchtailor.trace.standins import StandIns
from torchtailor.trace.threads import OtherThreads
from torchtailor.trace.values import Guess
from torchtailor.trace.weight_uses import WeightUse
from torchtailor.trace.world import Alone

_MOST_OPS_LISTED_AGAIN = 100_000
_OPTIMIZER_SCALAR = Guess(
    "The numbers that the optimizer reads from tensors do not change which ops it runs."
)


def trace_step(step: Step, *, may_choose: bool = True) -> Trace:
    """Without `may_choose`, a branch or a size that depends on unknown values is an error."""
    run = _costliest_trace if may_choose else trace_once
    with isolated():
        trace = run(step, HIGHEST_DRAW)
        if KEPT_LAYERS.statement in trace.assumptions:
            # Some models skip a layer on a low draw and others on a high one. Keep the run that does more.
            with contextlib.suppress(TraceError, InputError):
                trace = max(trace, run(step, LOWEST_DRAW), key=_work)
        place_on_gpu(trace)
    return trace


def _costliest_trace(step: Step, draw: float) -> Trace:
    def attempt(choices: Choices) -> tuple[Trace, Cost] | Failure:
        try:
            trace = trace_once(step, draw, choices)
        except (TraceError, InputError, SystemExit) as error:
            return failure_of(error)
        return trace, _cost(trace) if choices.asked or choices.picks else Cost(0, 0, 0, None)

    trace, assumptions = costliest(attempt)
    trace.assumptions += assumptions
    return trace


def _cost(trace: Trace) -> Cost:
    ops = tuple((op.facts.name, op.facts.output_shapes) for op in trace.ops)
    return Cost(max(trace.ledger.levels()), _work(trace), len(ops), hash(ops))


def _work(trace: Trace) -> int:
    return sum(op.facts.counts.flops for op in trace.ops)


def trace_once(step: Step, draw: float = HIGHEST_DRAW, choices: Choices | None = None) -> Trace:
    """Call it inside `isolated()`. Sizes are the tensors' own, not yet those of a GPU's allocator."""
    if step.world is None and fully_sharded(step.model):
        raise InputError(
            "FSDP keeps this model's weights to itself, so it can be estimated, but not planned. "
            "Plan for it before fully_shard."
        )
    with contextlib.suppress(Irregular):
        return _trace(step, draw, choices, reuses_layers=True)
    return _trace(step, draw, choices and choices.cleared(), reuses_layers=False)


def _trace(step: Step, draw: float, choices: Choices | None, *, reuses_layers: bool) -> Trace:
    ledger = Ledger()
    ghosts = Ghosts(ledger, draw=draw, choices=choices)
    stand_ins = StandIns(ghosts.adoptions)
    outside = Outside(
        stand_ins.replace_in_optimizer, lambda t: not all(map(values.is_ghost, dense_parts(t) or [t]))
    )
    try:
        trace = _GhostStep(step, ledger, ghosts, stand_ins, outside, reuses_layers).run()
    finally:
        events = len(ledger.events)
        ghosts.restore_outside_leaves()
        outside.restore()
        stand_ins.close()
        values.release(ledger.close())
        del ledger.events[events:]
    return trace


class _GhostStep(Engine):
    device_type = "cpu"

    def __init__(
        self,
        step: Step,
        ledger: Ledger,
        ghosts: Ghosts,
        stand_ins: StandIns,
        outside: Outside,
        reuses_layers: bool,
    ) -> None:
        self._step, self._ledger, self._ghosts, self._outside = step, ledger, ghosts, outside
        self._stepped: list[list[torch.Size]] = []
        """The shapes of the parameters of each optimizer that the model or the loss has stepped."""
        self._steps_own_optimizer = self._runs_backward = self._is_second_run = False
        self._differentiated_twice: set[str] = set()
        self._training = Training()
        self._optimizers: dict[str, None] = {}
        self._input_leaves: list[Tensor] = []
        self._saved: dict[Block, Scope] = {}
        self._saved_earlier: dict[Block, Scope] = {}
        self._last_ops, self._last_counts = range(0), 1
        stand_ins.replace_in_model(step.model)
        self._recorder = Recorder(
            step.model, step.device.in_training() if step.train else step.device, ledger, ghosts
        )
        self._rank = Alone()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            from torchtailor.trace.rank import Rank

            self._rank = Rank(step.model, step.world, self._recorder, stand_ins, ghosts.reader)
        reuses_layers &= not self._rank.has_hooks
        self._repeats = Repeats(step.model, self._recorder, is_enabled=reuses_layers)
        self._args = tuple(
            self._input(stand_ins, *named) for named in zip(step.argument_names(), step.args, strict=True)
        )
        self._kwargs = {name: self._input(stand_ins, name, value) for name, value in step.kwargs.items()}
        stand_ins.replace_around(step.closure)
        self._stand_ins = stand_ins
        if step.train and any(map(has_gradient_hooks, stand_ins.weights)):
            ghosts.reader.assume(
                "Hooks on parameters, such as an optimizer that steps in backward, do not run."
            )
        self._add_packed_weights(stand_ins.packed_weights)
        self._bypass_data_parallel()
        stand_ins.let_go()

    def _input(self, stand_ins: StandIns, name: str, value: Any) -> Any:
        replaced, tensors = stand_ins.replace_in_input(value, name)
        self._recorder.blocks_of(tensors)
        self._input_leaves += [tensor for tensor in tensors if tensor.requires_grad]
        return replaced

    def _add_packed_weights(self, packs: list[torch.ScriptObject]) -> None:
        for pack in packs:
            if hasattr(pack, "unpack"):
                self._ledger.residents.append(
                    Block(sum(t.nbytes for t in tensors_in(pack.unpack())), "parameters")
                )
            else:
                self._ghosts.reader.assume("Weights that are packed into TorchScript objects take no memory.")

    def _bypass_data_parallel(self) -> None:
        """These wrappers hold the real weights in C++, and talk to other processes."""
        kinds = (nn.DataParallel, *([] if self._rank.has_ddp else [nn.parallel.DistributedDataParallel]))
        for module in self._step.model.modules():
            if isinstance(module, kinds):
                vars(module)["forward"] = module.module
                self._ghosts.reader.assume(f"{type(module).__name__}'s own buffers and traffic are left out.")

    def run(self) -> Trace:
        step, recorder = self._step, self._recorder
        try:
            with self._recording():
                optimizer = self._make_optimizer() if step.train else None
                step.run(self, (self._args, self._kwargs), optimizer)
                is_unsettled = (step.is_function and self._was_lazy) or (step.train and self._rank.has_ddp)
                if self._stepped or step.warms_up or is_unsettled:
                    self._run_again(optimizer)
        except (InputError, UnsupportedTorchError, Irregular):
            raise
        except Exception as error:
            raise explain(error, recorder, step.model) from error
        finally:
            recorder.failure = None
            recorder.locals.clear()
        if self._stand_ins.generators.has_moved():
            self._ghosts.reader.assume(
                "The model draws from a generator of Python's or NumPy's; this is one outcome."
            )
        summary = step.summary(optimizer)
        if step.is_function and not summary.optimizer:
            summary = dataclasses.replace(summary, optimizer=" and ".join(self._optimizers) or None)
        return Trace(
            step=summary,
            device=step.device,
            modules=describe_modules(step.model),
            trainable_params=sum(
                p.numel() for p in _materialised(step.model.parameters()) if p.requires_grad
            ),
            ops=recorder.ops,
            ledger=self._ledger,
            calls=recorder.attribution.calls,
            output_shapes=recorder.attribution.output_shapes,
            saved=self._saved,
            assumptions=[*step.assumptions, *self._ghosts.reader.assumptions],
            read_values=self._ghosts.reader.has_read,
            sized_by_values=tuple(self._ghosts.reader.sized_by_values),
            micro_batch=self._last_ops,
            micro_batch_counts=self._last_counts,
            saved_earlier=self._saved_earlier | recorder.offloaded,
            differentiated_twice=frozenset(self._differentiated_twice),
            communicators=self._rank.communicators,
            weights={name: self._uses(module) for name, module in step.model.named_modules()},
        )

    def _uses(self, module: nn.Module) -> list[WeightUse]:
        storages = dict.fromkeys(weight.untyped_storage() for weight in own_weights(module))
        uses = [self._recorder.weight_uses[storage_key(storage)] for storage in storages]
        for use, storage in zip(uses, storages, strict=True):
            use.nbytes = storage.nbytes()
        return uses

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        model, recorder = self._step.model, self._recorder
        with (
            recorder.recording(),
            recorder.noting_generator_states(),
            respelt(self._ghosts.reader, self._step.device.backend),
            recorder.noting_optimizers(self._at_optimizer),
            self._outside.watching(),
            self._repeats.watching(),
            as_on(self._step.device),
            bitsandbytes_as_on(self._step.device.backend, model, self._ghosts.reader),
            self._ghosts.reader.answering_python(),
            raw_reads_guarded(),
            self._rank.running(),
            OtherThreads(lambda module: recorder.attribution.name_of(module) is not None).guarded(),
        ):
            with recorder.off_the_record("buffers"), torch.no_grad():
                self._step.set_mode()
                self._was_lazy = any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))
                self._was_lazy |= repacks_weights(model)
                if self._was_lazy and not self._step.is_function:
                    model(*self._args, **self._kwargs)
                self._rank.start()
            self._note_parameters()
            recorder.blocks_of(_materialised(self._step.buffers()), "buffers")
            yield

    def _note_parameters(self) -> None:
        for block in self._recorder.blocks_of(_materialised(weight_tensors(self._step.model)), "parameters"):
            block.kind = "parameters"

    @property
    def has_seen_optimizers(self) -> bool:
        return bool(self._stepped)

    def _make_optimizer(self) -> Optimizer | None:
        with self._recorder.off_the_record("optimizer"), self._in_optimizer():
            optimizer = self._step.make_optimizer()
            if not isinstance(optimizer, Optimizer):  # which would report its own first use
                with unintercepted():
                    self._stand_ins.replace_in_optimizer(optimizer)
        self._recorder.phase = "forward"
        return optimizer

    def _run_again(self, optimizer: Optimizer | None) -> None:
        """Take the step again: one that trains itself is in its steady state only after a first."""
        recorder, first, self._stepped = self._recorder, self._stepped, []
        self._rank.settle()
        for leaf in self._leaves() if self._runs_backward else ():
            leaf.grad = None
        self._note_gradients()
        self._note_parameters()
        self._ledger.restart()
        recorder.ops.clear()
        recorder.weight_uses.clear()
        recorder.streams.restart()
        recorder.attribution.calls.clear()
        self._is_second_run, warm_up, self._training = True, self._training, Training()
        self._step.run(self, (self._args, self._kwargs), optimizer)
        for doubt in doubts(self._step, warm_up, self._training):
            self._ghosts.reader.assume(doubt)
        if self._stepped != first:
            self._ghosts.reader.assume(
                "The model does not step the same optimizers in every call. This is its second call."
            )

    def _at_optimizer(self, optimizer: Optimizer, is_entering: bool) -> None:
        if self._steps_own_optimizer:
            return
        if not self._step.may_step_optimizers:
            raise InputError(
                f"{type(self._step.model).__name__} steps its own {type(optimizer).__name__}, so it can be "
                "estimated and measured, but not planned. Plan each network inside it, with optimizer=."
            )
        require_one_step(optimizer)
        recorder = self._recorder
        self._ghosts.reader.unknown_scalar = _OPTIMIZER_SCALAR if recorder.phase == "optimizer" else None
        if is_entering:
            self._optimizers[type(optimizer).__name__] = None
            self._training.optimizers.add(id(optimizer))
            self._stepped.append([p.shape for group in optimizer.param_groups for p in group["params"]])
            self._note_gradients()
            for leaf in filter(self._stand_ins.weights.__contains__, self._ghosts.outside_leaves):
                leaf.grad = None  # its stand-in has it now, where `zero_grad` will look
            return
        for block in recorder.blocks_of(tensors_inside(list(optimizer.state.values()))):
            block.kind = "optimizer"
        self._drop_host_state(optimizer)

    def _drop_host_state(self, optimizer: Optimizer) -> None:
        for block in self._recorder.blocks_of(state_on_host(optimizer, self._step.device)):
            block.nbytes = 0

    def micro_batches(self, count: int) -> Iterator[None]:
        """Run two at most. All but the first find gradients in place, so the second stands for the rest."""
        apart = int(count > 1 and self._rank.defers_gradients)  # the last then differs, so it runs too
        with self._rank.unsynchronised() if apart else contextlib.nullcontext():
            yield
            saved = self._saved
            self._grow_sparse_gradients(count - 1)
            if count - apart > 1:
                with self._repeated(count - apart - 1):
                    yield
        if apart:
            yield
        self._saved = saved

    @contextlib.contextmanager
    def updating(self, optimizer: Optimizer) -> Iterator[None]:
        with self._in_optimizer():
            with self._recorder.off_the_record("optimizer"):
                optimizer.step()  # the first step creates the state
            yield
        self._drop_host_state(optimizer)

    def _grow_sparse_gradients(self, micro_batches: int) -> None:
        """Each micro-batch adds its own entries, and the one to be run stands for the last."""
        for weight in _materialised(self._step.model.parameters()) if micro_batches > 1 else ():
            if weight.grad is not None and weight.grad.is_sparse:
                indices, entries = dense_parts(weight.grad)
                count = micro_batches * len(entries)
                parts = indices.new_empty(len(indices), count), entries.new_empty(count, *entries.shape[1:])
                weight.grad = sparse_coo(*parts, weight.shape, coalesced=False)

    @contextlib.contextmanager
    def _in_optimizer(self) -> Iterator[None]:
        self._recorder.phase = "optimizer"
        self._ghosts.reader.unknown_scalar, self._steps_own_optimizer = _OPTIMIZER_SCALAR, True
        yield
        self._ghosts.reader.unknown_scalar, self._steps_own_optimizer = None, False

    def differentiate(self, forward: Callable[[], Tensor | None]) -> None:
        """Also note what is kept between forward and backward."""
        recorder, start = self._recorder, len(self._recorder.ops)
        recorder.phase, self._saved, self._saved_earlier = "forward", {}, {}
        recorder.offloaded.clear()
        may_train = self._step.train or self._is_second_run
        with self._noting_own_passes(start) if may_train else contextlib.nullcontext():
            loss = forward()
        self._runs_backward = loss is not None
        if loss is None:
            return
        self._note_parameters()  # forward may have assigned to a weight's `data`
        candidates = [block for block in self._ledger.alive() if block.kind not in ("parameters", "buffers")]
        saved = self._saved = max(self._saved_now(), self._saved, key=bytes_in)
        loss_blocks = recorder.blocks_of([loss])
        recorder.phase = "backward"
        self._repeats.backward(loss, start)
        del loss
        self._last_ops = range(start, len(recorder.ops))
        # What died with the graph was kept by it too, on a custom Function's context or in a closure.
        for block in candidates:
            if (
                block.scope
                and not block.is_alive
                and block.kind == "activations"
                and block not in loss_blocks
            ):
                saved.setdefault(block, block.scope)
        self._note_gradients()

    @contextlib.contextmanager
    def _noting_own_passes(self, start: int) -> Iterator[None]:
        """Follow the backward passes that the user's code takes itself, from that op on."""

        def differentiating(run: Callable[[], Any], create_graph: bool) -> Any:
            if running_node() is not None:  # a reentrant checkpoint's, or a loop's
                return run()
            self._saved_earlier |= (saved := self._saved_now())
            self._saved = max(self._saved, saved, key=bytes_in)
            ops, first = self._recorder.ops, len(self._recorder.ops)
            result = run()
            self._training.passes[create_graph] += 1
            if create_graph:
                self._differentiated_twice.update(name for op in ops[first:] for name in op.scope.owners)
            self._last_ops = range(start, len(ops))
            self._note_gradients()
            return result

        with self._recorder.noting_saved_tensors(), around_backward(differentiating):
            yield

    def _saved_now(self) -> dict[Block, Scope]:
        blocks = (block for block in self._ledger.alive() if block.kind not in ("parameters", "buffers"))
        return {block: block.first_saver for block in blocks if block.savers and block.first_saver}

    def _leaves(self) -> list[Tensor]:
        return [
            *_materialised(self._step.model.parameters()),
            *self._input_leaves,
            *self._ghosts.outside_leaves,
        ]

    def _note_gradients(self) -> None:
        for leaf in self._ghosts.outside_leaves:  # a weight that forward reached through a closure
            if (weight := self._stand_ins.weights.get(leaf)) is not None and weight.grad is None:
                weight.grad = leaf.grad
        for block in self._recorder.blocks_of(leaf.grad for leaf in self._leaves() if leaf.grad is not None):
            if block.scope:  # a sparse gradient's indices may be an input
                block.kind = "gradients"

    @contextlib.contextmanager
    def _repeated(self, times: int) -> Iterator[None]:
        """Count the work inside that many times. Each repeat reaches the same levels of memory."""
        recorder = self._recorder
        start, calls = len(recorder.ops), recorder.attribution.calls.copy()
        is_listed = start * times <= _MOST_OPS_LISTED_AGAIN
        self._last_counts = 1 if is_listed else times
        with counted(self._last_counts):
            yield
        if is_listed:
            recorder.ops += recorder.ops[start:] * (times - 1)
        else:
            self._ghosts.reader.assume(
                f"The second micro-batch's ops are listed once, with the work of {times:,}."
            )
        for name, count in (recorder.attribution.calls - calls).items():
            recorder.attribution.calls[name] += count * (times - 1)


def _materialised(tensors: Any) -> list[Tensor]:
    return [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]
