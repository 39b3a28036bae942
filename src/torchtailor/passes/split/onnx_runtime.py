"""ONNX Runtime as a back end: a part's translation to ONNX, and the sessions that run it."""

import contextlib
import importlib.util
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from torchtailor._torch.dynamo import outside_compilation
from torchtailor._torch.export import quiet
from torchtailor.errors import InputError, SplitWarning
from torchtailor.passes.comparison import default_tolerance
from torchtailor.passes.split.capture import without_autocast
from torchtailor.passes.split.sizes import Shapes, SizeRange, dynamic_dims, shapes_of
from torchtailor.runtime import threads
from torchtailor.runtime.cache import Cache

NAME = "onnxruntime"
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
DTYPES = frozenset((torch.float64, torch.float32, torch.float16, *_INTEGERS))
"""Tensors cross as NumPy arrays."""

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_LARGEST_MESSAGE = 3 * 2**29  # Protobuf stops at 2 GiB.
_MOST_SESSIONS = 8
_SHAPES_COMPARED = 2
_CUDNN_OPS = frozenset({"Conv", "ConvTranspose", "LSTM", "GRU", "RNN"})
_CUBLAS_OPS = frozenset({"MatMul", "Gemm", "Einsum", "Attention"})
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_HIDDEN = "Hidden"

Dims = Sequence[Sequence[int]]
"""For each input, its dynamic dimensions."""


def require_installed() -> None:
    if missing := [
        name for name in ("onnx", "onnxruntime", "onnxscript") if not importlib.util.find_spec(name)
    ]:
        raise InputError(f"This back end needs {', '.join(missing)}: pip install 'torchtailor[onnx]'.")


class OnCopies(nn.Module):
    """Hides from the exporter that inputs may be written or returned, which it treats specially."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part, self.training = part, False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.clone() for result in self.part(*(tensor.clone() for tensor in inputs)))


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    with (
        threads.alone(),
        quiet(),
        outside_compilation(),
        without_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def exported(module: nn.Module, inputs: Sequence[Tensor], dims: Dims = ()) -> ExportedProgram:
    """Export a module whose `forward` takes `*inputs`."""
    shapes = (tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in dims),) if any(dims) else None
    with _exporting():
        # An example's size of 1 would be taken for a constant, and the same tensor twice for one input.
        examples = tuple(
            torch.empty_like(tensor)
            if all(tensor.shape[dim] > 1 for dim in own)
            else tensor.new_empty([max(n, 2) if dim in own else n for dim, n in enumerate(tensor.shape)])
            for tensor, own in zip(inputs, dims or [()] * len(inputs), strict=True)
        )
        return torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)


def inputs_of(program: ExportedProgram) -> list[Node]:
    names = program.graph_signature.user_inputs
    return [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]


def to_onnx(part: nn.Module, inputs: Sequence[Tensor], dims: Dims = ()) -> Any:
    """Translate a part. Its inputs are named `input_0`, `input_1`..."""
    require_installed()
    program = exported(OnCopies(part), inputs, dims)
    with _exporting():
        names = [f"input_{number}" for number in range(len(inputs))]
        translated = torch.onnx.export(program, input_names=names, dynamo=True, optimize=False, verbose=False)
        _optimize(translated)
        return translated


def _optimize(program: Any) -> None:
    """Run the exporter's optimizer, which the nodes that it gets wrong pass under another name.

    It takes `x + 1e-8` and `x * 0.999999` for `x`, and merges clamps whose ranges do not meet.
    """
    from onnxscript import optimizer

    optimizer.inline(program.model)
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    for node in program.model.graph.all_nodes():
        is_slight = node.op_type in _NEUTRAL and any(
            _is_nearly(x, _NEUTRAL[node.op_type]) for x in node.inputs
        )
        if is_slight or node.op_type in ("Clip", "Min", "Max"):
            node.op_type = _HIDDEN + node.op_type
    program.optimize()
    for node in program.model.graph.all_nodes():
        node.op_type = node.op_type.removeprefix(_HIDDEN)


def _is_nearly(value: Any, number: int) -> bool:
    constant = value.const_value
    return constant is not None and constant.size == 1 and 0 < abs(constant.numpy().item() - number) < 1e-4


def is_large(program: Any) -> bool:
    """Whether the weights need a file of their own."""
    weights = program.model.graph.initializers.values()
    return bool(sum(value.const_value.nbytes for value in weights) >= _LARGEST_MESSAGE)


class Session:
    """One ONNX Runtime session, called with tensors."""

    def __init__(self, program: Any, *, tf32: bool = True) -> None:
        """With `tf32`, a GPU may use TF32 where torch's flags allow it."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # Each part has a pool of threads, which would otherwise spin while the others work.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._ops = {node.op_type for node in program.model.graph.all_nodes()}
        self._has_cuda = _CUDA in onnxruntime.get_available_providers()
        self._uses_tf32 = tf32 and self._has_cuda and _allows_tf32(self._ops)
        providers = [*[(_CUDA, {"use_tf32": int(self._uses_tf32)})] * self._has_cuda, _CPU]
        if is_large(program):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                program.save(path := Path(folder, "part.onnx"), external_data=True)
                self._session = onnxruntime.InferenceSession(path, options, providers)
        else:
            self._session = onnxruntime.InferenceSession(
                program.model_proto.SerializeToString(), options, providers
            )
        self._used = {argument.name for argument in self._session.get_inputs()}

    @property
    def follows_flags(self) -> bool:
        return not self._has_cuda or self._uses_tf32 == _allows_tf32(self._ops)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        named = ((f"input_{number}", tensor) for number, tensor in enumerate(tensors))
        feed = {name: tensor.numpy(force=True) for name, tensor in named if name in self._used}
        home = tensors[0].device if tensors else "cpu"
        return [torch.from_numpy(array).to(home) for array in self._session.run(None, feed)]


def require_loadable(path: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    onnxruntime.InferenceSession(path, options, [_CPU])


def _allows_tf32(ops: set[str]) -> bool:
    """A session has one switch and torch has two, so TF32 needs each that bears on the session's ops."""
    flags: list[Any] = [torch.backends.cudnn.conv] if ops & _CUDNN_OPS else []  # type: ignore[attr-defined]
    if ops & _CUBLAS_OPS or not flags:
        flags.append(torch.backends.cuda.matmul)
    return all(flag.fp32_precision == "tf32" for flag in flags)


class _Entry(NamedTuple):
    session: Session
    dtypes: list[torch.dtype]
    sizes: SizeRange
    compared: set[Shapes] | None
    """The shapes at which a dynamic session has given PyTorch's values. `None` for a static one."""


class OnnxPart:
    """Runs a part at any sizes. One session serves all those that the part's graph leaves dynamic.

    Ops are tried at the example's sizes only, and export never considers a size of 1. So a dynamic session is
    compared with PyTorch at its first shapes and at such sizes. If it differs, each shape gets its own.
    """

    def __init__(self, part: GraphModule, inputs: Sequence[Tensor]) -> None:
        self._part = part
        self._dims: Dims = list(map(dynamic_dims, part.graph.find_nodes(op="placeholder")))
        self._is_dynamic = any(self._dims)
        self._entries = Cache[_Entry](_MOST_SESSIONS)
        self._is_idle = not part.graph.output_node().all_input_nodes
        self._needs_own: set[Shapes] = set()
        if not self._is_idle:
            self._entry_for(inputs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if self._is_idle:
            return []
        entry, shapes = self._entry_for(inputs), shapes_of(inputs)
        if entry is None:
            message = (
                "ONNX cannot keep a part's sizes dynamic, and they keep changing. New ones run in PyTorch."
            )
            warnings.warn(message, SplitWarning, stacklevel=1)
            return list(OnCopies(self._part)(*inputs))
        if entry.compared is None:
            return entry.session(*inputs)
        is_small = any(shape[dim] == 1 for shape, own in zip(shapes, self._dims, strict=False) for dim in own)
        if shapes in entry.compared or (len(entry.compared) >= _SHAPES_COMPARED and not is_small):
            return entry.session(*inputs)
        with contextlib.suppress(Exception):
            if all(map(_is_close, results := entry.session(*inputs), OnCopies(self._part)(*inputs))):
                entry.compared.add(shapes)
                return results
        results = self._add(inputs, ()).session(*inputs)  # This raises if the inputs are at fault.
        self._needs_own.add(shapes)
        if not is_small:
            self._dims = ()
        return results

    def _entry_for(self, inputs: Sequence[Tensor]) -> _Entry | None:
        """`None` if a part that should be dynamic has had too many sessions."""
        shapes, dtypes = shapes_of(inputs), [tensor.dtype for tensor in inputs]
        may_share = any(self._dims) and shapes not in self._needs_own and all(map(all, shapes))

        def suits(entry: _Entry) -> bool:
            is_usable = entry.dtypes == dtypes and entry.session.follows_flags
            return is_usable and (may_share or entry.compared is None) and entry.sizes.admits(shapes, True)

        if found := self._entries.find(suits):
            return found
        if self._is_dynamic and len(self._entries.entries()) == _MOST_SESSIONS:
            return None
        if may_share:
            with contextlib.suppress(Exception):  # Some ops have a translation only for known sizes.
                if suits(made := self._add(inputs, self._dims)):
                    return made
            self._needs_own.add(shapes)
        return self._add(inputs, ())

    def _add(self, inputs: Sequence[Tensor], dims: Dims) -> _Entry:
        program = to_onnx(self._part, inputs, dims)
        sizes, dtypes = SizeRange(inputs_of(program.exported_program)), [tensor.dtype for tensor in inputs]
        return self._entries.add(_Entry(Session(program), dtypes, sizes, set() if dims else None))


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return agrees(found, expected, default_tolerance(expected.dtype))


def agrees(found: Tensor, expected: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    """Whether two tensors differ by at most `tolerance` of the largest value, or of a larger `floor`."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    found = found.to(expected.device)
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(found, expected)
    allowed = tolerance * max(magnitude(expected), floor)
    if float((found - expected).abs_().max()) <= allowed:
        return True
    return bool(torch.isclose(found, expected, rtol=tolerance, atol=allowed, equal_nan=True).all())


def magnitude(tensor: Tensor) -> float:
    """Return the largest absolute value, but for infinities and the numbers that stand for them in masks."""
    if not tensor.is_floating_point() or not tensor.numel():
        return 0.0
    limit, sizes = torch.finfo(tensor.dtype).max / 2, tensor.abs()
    largest = float(sizes.max())
    return largest if largest < limit else float(sizes.where(sizes < limit, 0).max())
