"""A split as users hold it."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from rich.console import RenderableType
from torch import nn

from torchtailor._torch.hooks import drop_hooks
from torchtailor.errors import InputError, PlanError, SplitWarning
from torchtailor.passes.calls import copy_call
from torchtailor.passes.comparison import Leaves, default_tolerance, largest_error, leaves
from torchtailor.passes.fingerprint import require_match
from torchtailor.passes.plan import Plan
from torchtailor.passes.split import deploy, onnx_runtime, trial
from torchtailor.passes.split.backends import CALLABLE, Backend, Target, backend_name, target_for
from torchtailor.passes.split.capture import ModelGraph, as_module, call_for, capture
from torchtailor.passes.split.division import untried_faults
from torchtailor.passes.split.example import from_json
from torchtailor.passes.split.module import SplitModule
from torchtailor.passes.split.overrides import AroundPieces, InPlace, PieceRunner, SplitWrapper
from torchtailor.passes.split.pieces import capture_piece, module_calls
from torchtailor.passes.split.stitching import Cut
from torchtailor.passes.verify import Trial, verify
from torchtailor.profiling.isolation import collector_paused
from torchtailor.profiling.real_run import restored
from torchtailor.profiling.step import Call
from torchtailor.records.files import Format, StrPath
from torchtailor.records.plan import Verification
from torchtailor.records.split import SplitRecord
from torchtailor.report.profile import Profile
from torchtailor.report.split import split_view
from torchtailor.report.split_drawing import split_svg
from torchtailor.runtime.overrides import override_forward, overrides_on, remove_overrides
from torchtailor.state.replicas import replicate

_NEEDS_INPUTS = (
    "This plan's inputs held objects that a file cannot: pass them, as in apply(model, args, kwargs)."
)


class _Graph(NamedTuple):
    """The model's graph or a piece's, with its share of the plan."""

    path: str
    captured: ModelGraph
    cut: Cut


class SplitPlan(Plan, SplitRecord):
    """Which ops go in which part, and why the others stay on the CPU."""

    FORMAT: ClassVar[Format] = Format("split-plan", version=1)

    def _defer_after(self, profile: Callable[[], Profile]) -> None:
        """Estimate the split model only when `after` is first read.

        It takes a second trace, which whoever only wants the parts need not wait for.
        """
        del vars(self)["after"]
        vars(self)["_profile_after"] = profile

    def __getattr__(self, name: str) -> Profile:
        if name != "after" or "_profile_after" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        with collector_paused():
            vars(self)["after"] = vars(self)["_profile_after"]()
        del vars(self)["_profile_after"]
        return self.after

    def __getstate__(self) -> dict[str, Any]:
        return {"after": self.after, **vars(self)}

    def apply(
        self,
        model: Any,
        args: Any = None,
        kwargs: Any = None,
        *,
        backend: Backend = None,
        inplace: bool = False,
        frozen: bool = False,
    ) -> nn.Module:
        """A module that is called like `model`, and whose children are the parts.

        For a model that does not export whole, it is a replica whose submodules run their parts.

        Args:
            args, kwargs: the example inputs, needed only if the plan was loaded and they held objects.
            backend: in place of the plan's own; needed if the plan was loaded and that was a callable.
            inplace: return `model` itself, whose `forward` then runs the parts.
            frozen: a promise that no weight is written through `.data` or NumPy. Without it, each call reads
                the weights once to see that the back end's copies are still right.
        """
        if inplace and not isinstance(model, nn.Module):
            raise InputError(f"inplace=True needs a torch.nn.Module, not {type(model).__name__}.")
        given, module = _given_call(model, args, kwargs), as_module(model)
        wrappers = (override.wrapper for each in module.modules() for override in overrides_on(each))
        if (inplace or self.pieces) and any(isinstance(wrapper, SplitWrapper) for wrapper in wrappers):
            raise PlanError("This model is split already. Undo that first, with its plan's remove(model).")
        target = target_for(self._backend(backend), frozen=frozen)
        needs_call = target is not None and target.name == onnx_runtime.NAME and not self.tried
        # Compilers leave copies of the weights in cycles, which must not pile up.
        with collector_paused() if target is None else contextlib.nullcontext():
            if self.pieces:
                return self._with_pieces(module if inplace else replicate(module), given, target)
            if not inplace:
                return self._assemble(self._graphs(module, given, needs_call=needs_call)[0], target)
            unhooked = replicate(module)
            drop_hooks(unhooked)  # they still run, around `forward`
            override_forward(
                module,
                InPlace(
                    self.graph,
                    module,
                    self._assemble(self._graphs(unhooked, given, needs_call=needs_call)[0], target),
                ),
            )
            return module  # type: ignore[no-any-return]

    def remove(self, model: nn.Module) -> None:
        """Undo `apply(model, inplace=True)`."""

        def is_own(wrapper: object) -> bool:
            return isinstance(wrapper, SplitWrapper) and wrapper.digest == self.graph

        if not any(is_own(override.wrapper) for override in overrides_on(model)):
            raise PlanError(f"This plan has not been applied to this {type(model).__name__}.")
        for module in model.modules():
            remove_overrides(module, is_own)

    def export(self, model: Any, folder: StrPath, args: Any = None, kwargs: Any = None) -> None:
        """Write the parts, with the model's weights, and a `manifest.json` that says how to run them.

        Accelerator parts become `.onnx` files, unless the back end is Inductor or a torch device. All others
        become `.pt2` files. An earlier export in `folder` is replaced whole or not at all.

        Args:
            args, kwargs: the example inputs, needed only if the plan was loaded and they held objects.
        """
        deploy.former_files(folder)  # Fail before the work, not after it.
        module = as_module(model)
        if any(weight.is_meta for weight in (*module.parameters(), *module.buffers())):
            raise InputError("The files hold the weights: export a model that is not on `meta`.")
        graphs = self._graphs(module, _given_call(model, args, kwargs), needs_call=True)
        deploy.write(module, [deploy.Source(*graph, self._onnx_parts(graph)) for graph in graphs], folder)

    def verify(  # type: ignore[override]
        self,
        model: Any,
        args: Any = (),
        kwargs: Any = None,
        *,
        backend: Backend = None,
        tolerance: float | None = None,
    ) -> Verification:
        """Run both. If they disagree, the error names the first part whose numbers drift.

        `tolerance` is the largest error allowed, as a share of a tensor's largest value.
        """
        call, module = call_for(model, args, kwargs), as_module(model)
        has_example = self.example or "_example_call" in vars(self)
        given, target = None if has_example and not self.pieces else call, target_for(self._backend(backend))
        if self.pieces:
            make = functools.partial(self._with_pieces, given=given)
            fitted = make(replicate(module), target=target)
        else:
            (graph,) = self._graphs(module, given)
            fitted = self._assemble(graph, target)
        try:
            with _without_encoder_fast_path():
                return verify(module, fitted, *call, Trial(train=None, tolerance=tolerance))
        except PlanError:
            plain = make(replicate(module), target=None) if self.pieces else self._assemble(graph, None)
            _raise_first_drift(module, plain, fitted, call, tolerance)
            raise

    def __rich__(self) -> RenderableType:
        return split_view(self)

    def _whole_view(self) -> RenderableType:
        return split_view(self, whole=True)

    def _figure(self) -> str:
        return split_svg(self.parts)

    def _backend(self, given: Backend) -> Backend:
        backend = vars(self).get("_given_backend", self.backend) if given is None else given
        if backend == CALLABLE:
            raise PlanError("The plan was made for a back end that a file cannot hold. Pass it as backend=.")
        stateful = next((part for part in self.parts if part.accelerated and part.stateful), None)
        if stateful and backend_name(backend) not in (None, CALLABLE):
            raise PlanError(
                f"{stateful.name} draws random numbers or updates statistics, which {backend} would do "
                "differently. Give the back end to split(), which then leaves those ops on the CPU."
            )
        return backend

    def _graphs(self, model: nn.Module, given: Call | None, *, needs_call: bool = False) -> list[_Graph]:
        """Capture the model's graph again, or each of its pieces'."""
        require_match(self.model, model)
        call = given or vars(self).get("_example_call") or (self.example and from_json(self.example))
        if self.pieces:
            graphs = list(self._piece_graphs(model, given))
        elif call or (isinstance(model, torch.fx.GraphModule) and not needs_call):
            cut = Cut(self.parts, self.graph, self.gradients, self.writes_inputs, self.device)
            graphs = [_Graph("", capture(model, call or ((), {}), gradients=self.gradients), cut)]
        else:
            raise InputError(_NEEDS_INPUTS)
        for path, captured, cut in graphs:
            if captured.digest != cut.graph:
                causes = "its code, settings or inputs, or the version of torch,"
                cause = "it is in another mode" if model.training != self.training else f"{causes} differ"
                subject = f"The graph of {path}" if path else "The model's graph"
                raise PlanError(f"{subject} is not the one that was split: {cause}. Make the plan again.")
        return graphs

    def _piece_graphs(self, model: nn.Module, given: Call | None) -> Iterator[_Graph]:
        calls = vars(self).get("_piece_calls") or [p.example and from_json(p.example) for p in self.pieces]
        if not all(calls) and not given:
            raise InputError(_NEEDS_INPUTS)
        seen = {} if all(calls) or not given else module_calls(model, given)
        parts = {part.name: part for part in self.parts}
        for piece, call in zip(self.pieces, calls, strict=True):
            found = seen.get((piece.module, piece.call))
            if not (call := call or (found and found.example)):
                raise PlanError(f"With these inputs, the model does not call {piece.module} as planned.")
            try:
                own, module = tuple(parts[name] for name in piece.parts), model.get_submodule(piece.module)
            except (KeyError, AttributeError) as error:
                raise PlanError(f"The plan is damaged: a piece names what is not there ({error}).") from None
            cut = Cut(own, piece.graph, self.gradients, piece.writes_inputs, self.device, is_fragment=True)
            yield _Graph(piece.module, capture_piece(module, call, gradients=self.gradients), cut)

    def _with_pieces(self, model: nn.Module, given: Call | None, target: Target | None) -> nn.Module:
        splits: dict[str, list[SplitModule]] = {}
        for graph in self._graphs(model, given):
            if any(part.accelerated for part in graph.cut.parts):
                splits.setdefault(graph.path, []).append(self._assemble(graph, target))
        for path, own in splits.items():
            module = model.get_submodule(path)
            override_forward(module, PieceRunner(self.graph, path, module, own))
        override_forward(model, AroundPieces(self.graph, self.training, target is not None))
        return model

    def _assemble(self, graph: _Graph, target: Target | None) -> SplitModule:
        captured = graph.captured
        if target is not None and any(weight.is_meta for weight in captured.model.parameters()):
            raise InputError(
                "A back end needs real weights: apply the plan to a model that is not on `meta`."
            )
        if target is not None and captured.model.training and not self.training and captured.exported is None:
            raise PlanError("The model was split in eval mode. Call eval() on it first.")
        if target is not None and target.name == onnx_runtime.NAME:
            self._require_right_values(graph)
        return SplitModule(captured, graph.cut, target)

    def _faults(self, graph: _Graph) -> dict[torch.fx.Node, str]:
        return {} if self.tried else untried_faults(graph.captured, graph.cut.parts)

    def _require_right_values(self, graph: _Graph) -> None:
        for node, reason in self._faults(graph).items():
            if reason == trial.WRONG:
                raise PlanError(
                    f"The plan gives {node.name} ({node.target}) to the accelerator, but {reason}. "
                    'Split with backend="onnxruntime", which leaves such ops on the CPU.'
                )

    def _onnx_parts(self, graph: _Graph) -> frozenset[str]:
        """Name the parts to write as ONNX. A plan made for no back end may have ops that ONNX cannot hold."""
        if self.backend not in (None, CALLABLE, onnx_runtime.NAME):
            return frozenset()
        parts = [part for part in graph.cut.parts if part.accelerated]
        faults = {node.name: reason for node, reason in self._faults(graph).items()} if parts else {}
        names = set()
        for part in parts:
            causes = [f"it has {name}, and {faults[name]}" for name in part.nodes if name in faults]
            if causes := ["it draws random numbers or updates statistics"] * part.stateful + causes:
                message = f"{part.name} is written as .pt2, and not as ONNX: {causes[0]}."
                remedy = 'With backend="onnxruntime", split leaves only such ops to PyTorch.'
                warnings.warn(f"{message} {remedy}", SplitWarning, stacklevel=3)
            else:
                names.add(part.name)
        return frozenset(names)


def _given_call(model: Any, args: Any, kwargs: Any) -> Call | None:
    return None if args is None and kwargs is None else call_for(model, () if args is None else args, kwargs)


@contextlib.contextmanager
def _without_encoder_fast_path() -> Iterator[None]:
    """Graphs never hold it, and it gives other values at padded positions than the layers' own ops do."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _raise_first_drift(
    model: nn.Module, plain: nn.Module, fitted: nn.Module, call: Call, tolerance: float | None
) -> None:
    expected, found = (_part_outputs(model, split, call) for split in (plain, fitted))
    dtypes = [
        tensor.dtype
        for outputs in expected.values()
        for tensor in outputs.values()
        if torch.is_tensor(tensor)
    ]
    for name, outputs in expected.items():
        try:
            largest_error(
                outputs,
                found.get(name, outputs),
                default_tolerance(*dtypes) if tolerance is None else tolerance,
            )
        except PlanError as error:
            raise PlanError(f"{name} is the first part whose numbers drift: {error}") from None


def _part_outputs(model: nn.Module, split: nn.Module, call: Call) -> dict[str, Leaves]:
    """Return what each part gives at its first call."""
    outputs: dict[str, Leaves] = {}

    def keep(name: str, module: nn.Module, inputs: Any, results: Any) -> None:
        outputs.setdefault(name, leaves(results, "its output"))

    if isinstance(split, SplitModule):
        split = split._serving(*call)
    wrappers = (override.wrapper for each in split.modules() for override in overrides_on(each))
    holders: list[nn.Module] = [
        own for wrapper in wrappers if isinstance(wrapper, PieceRunner) for own in wrapper.splits
    ]
    with (
        restored(model, split),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore", category=SplitWarning),
    ):
        for name, part in (child for holder in holders or [split] for child in holder.named_children()):
            part.register_forward_hook(functools.partial(keep, name))
        args, kwargs = copy_call(*call)
        split(*args, **kwargs)
    return outputs
