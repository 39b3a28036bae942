"""Storages without data, and the tensors behind a tensor."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import _C, Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torchtailor._torch.selfcheck import unsupported

Subclass = TypeVar("Subclass", bound=Tensor)

_CAN_SEAL = hasattr(_C, "_clear_storage_data_ptr_access_error_msg")
_SEALED = (
    "this tensor has no values: it belongs to a step that torchtailor estimated or planned. Use it only on "
    "the thread that runs the step, and do not keep it"
)
_CPU = torch.device("cpu")
OFFLOADED = "_torchtailor_offloaded"
QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)

# How torch words its refusals to read a storage that has no data.
NO_DATA_MESSAGES = (
    _SEALED,
    "Cannot access data pointer",
    "unallocated storage",
    "invalid python storage",
    "data is not allocated yet",
)


def storage_key(storage: UntypedStorage) -> int:
    """Unique among the storages that are alive."""
    return storage._cdata  # type: ignore[no-any-return]


def tensor_on(
    storage: UntypedStorage, dtype: torch.dtype, offset: int, shape: Sequence[int], stride: Sequence[int]
) -> Tensor:
    if dtype in QUANTISED:
        tensor = torch._empty_affine_quantized([0], dtype=dtype, device=_CPU)
    else:
        tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return while_unsealed(storage, tensor.set_, storage, offset, shape, stride)


def while_unsealed(storage: UntypedStorage, set_: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call `set_`, which looks at the pointer of a storage, even if that has no data."""
    if not (_CAN_SEAL and _C._storage_throw_on_immutable_data_ptr(storage._cdata)):
        return set_(*args)
    _C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    try:
        return set_(*args)
    finally:
        _seal(storage)


def dataless_storage(nbytes: int) -> UntypedStorage:
    """A CPU storage that claims `nbytes` and holds none. Reading it raises."""
    storage: UntypedStorage = _C._construct_storage_from_data_pointer(0, _CPU, nbytes)  # type: ignore[assignment]
    (_seal if _CAN_SEAL else _forbid_reading)(storage)
    return storage


def _seal(storage: UntypedStorage) -> None:
    """Make every kernel raise, even one that only reads, in a thread that no interceptor sees."""
    _C._set_storage_data_ptr_access_error_msg(storage._cdata, _SEALED)


def zeroed_storage(nbytes: int) -> UntypedStorage:
    return torch.zeros(nbytes, dtype=torch.uint8, device=_CPU).untyped_storage()


def _forbid_reading(storage: UntypedStorage) -> None:
    _C._set_throw_on_mutable_data_ptr(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))


def discard_data(storage: UntypedStorage) -> None:
    """Turn a storage into a dataless one, under all the tensors that view it."""
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(dataless_storage(storage.nbytes()))
    else:
        _forbid_reading(storage)


def resize_dataless(storage: UntypedStorage, nbytes: int) -> None:
    """Have a storage claim another size, under all the tensors that view it. It then has no data."""
    for size in (0, nbytes):  # torch swaps only equal sizes, unless one is empty
        storage._swap_data_ptr_(dataless_storage(size))  # type: ignore[attr-defined]


def supply_data(storage: UntypedStorage, data: UntypedStorage) -> bool:
    """The reverse of `discard_data`, if this torch can. It takes the data out of `data`."""
    if not hasattr(storage, "_swap_data_ptr_"):
        return False
    storage._swap_data_ptr_(data)
    return True


def swap_data(storage: UntypedStorage, other: UntypedStorage) -> None:
    """Exchange the memory of two storages of one size and device, under all the tensors that view them."""
    storage._swap_data_ptr_(other)  # type: ignore[attr-defined]


def storage_at(address: int | None, device: torch.device, nbytes: int, otherwise: str = "") -> UntypedStorage:
    """A storage on memory that the caller keeps alive. Without an address, reading it raises `otherwise`."""
    storage: UntypedStorage = _C._construct_storage_from_data_pointer(address or 0, device, nbytes)  # type: ignore[assignment]
    if address is None:
        seal(storage, otherwise)
    return storage


def seal(storage: UntypedStorage, message: str) -> None:
    """Make every use of a storage without data raise this."""
    if not _CAN_SEAL:
        raise unsupported("offload from a GPU to disk", "a kernel would follow a null pointer, and not raise")
    _C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def is_offloaded(storage: UntypedStorage) -> bool:
    """Whether a plan keeps this storage's bytes off the device, between their uses."""
    return hasattr(storage, OFFLOADED)


def bytes_held(storage: UntypedStorage) -> int:
    """What a storage takes of its device's memory. One that is offloaded borrows a buffer for each use."""
    return 0 if is_offloaded(storage) else storage.nbytes()


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


class DispatchSubclass(Tensor):
    """The base of a class that sees its tensors' ops below autograd, and whose results are plain."""

    __torch_function__ = _C._disabled_torch_function_impl  # type: ignore[assignment]


def as_class(tensor: Tensor, kind: type[Subclass]) -> Subclass:
    """An alias of a class that has its own `__torch_dispatch__`."""
    return Tensor._make_subclass(kind, tensor)


def wrapper_like(tensor: Tensor, kind: type[Tensor]) -> Tensor:
    """A CPU tensor of this subclass with the same shape and dtype, and no data."""
    return Tensor._make_wrapper_subclass(kind, tensor.shape, dtype=tensor.dtype, device=_CPU)


def strided_wrapper(
    kind: type[Subclass],
    shape: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Subclass:
    """A tensor of this subclass that has no data of its own."""
    return Tensor._make_wrapper_subclass(kind, shape, strides=stride, dtype=dtype, device=device)


def without_subclass_overrides() -> contextlib.AbstractContextManager[Any]:
    return _C.DisableTorchFunctionSubclass()


def become(tensor: Tensor, other: Tensor) -> None:
    """Give `tensor` the contents and class of `other`, for all who hold it. It leaves any autograd graph."""
    with _C.DisableTorchFunction():
        _C._swap_tensor_impl(tensor, other)
    with contextlib.suppress(TypeError):  # it has slots; each op on it then fails with torch's own error
        tensor.__class__ = type(other)


def become_empty(tensor: Tensor, kind: type[Tensor]) -> None:
    """Like `become`, for a tensor that C++ refers to weakly. It keeps its place in its graph."""
    with _C.DisableTorchFunction():
        tensor.data = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    tensor.__class__ = kind


def without_overrides(function: Callable[..., Any], *args: Any) -> Any:
    with _C.DisableTorchFunction():
        return function(*args)


def drop_gradient_if(tensor: Tensor, condition: Callable[[Tensor], bool]) -> None:
    with _C.DisableTorchFunction():
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None and condition(tensor.grad):
            tensor.grad = None


def own_storages(tensor: Tensor) -> list[UntypedStorage]:
    """Of a plain or sparse CPU tensor. Any other kind has none of its own that we could have made."""
    with _C.DisableTorchFunction():
        keys = _C._dispatch_keys(tensor)
        if keys.has(_C.DispatchKey.Python) or not tensor.is_cpu:
            return []
        is_dense = tensor.layout is torch.strided
        parts = [tensor] * _C._has_storage(tensor) if is_dense else dense_parts(tensor)
        return [part.untyped_storage() for part in parts]


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def owns_memory(tensor: Tensor) -> bool:
    """Whether its storage is real, unlike that of a `meta` tensor, a wrapper or one of `torch.func`'s."""
    if type(tensor) is not Tensor and _C._dispatch_keys(tensor).has(_C.DispatchKey.Python):
        return False
    is_wrapped = _C._functorch.is_functorch_wrapped_tensor(tensor)
    return _C._has_storage(tensor) and not (is_wrapped or tensor.is_meta or tensor._is_zerotensor())


def version(tensor: Tensor) -> int:
    """Goes up with each write."""
    return tensor._version


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass that only holds other tensors, as DTensor and torchao's weights do."""
    return type(tensor) is not Tensor and is_traceable_wrapper_subclass(tensor)


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors whose storages hold this one's data: itself, unless it is sparse or a wrapper."""
    if is_wrapper(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        return [part for item in inner if isinstance(item, Tensor) for part in dense_parts(item)]
    layout = tensor.layout
    if layout is torch.strided:
        return [tensor]
    if layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def rebuild_wrapper(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    names, context = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    inner = {name: getattr(tensor, name) for name in names}
    inner = {name: convert(item) if isinstance(item, Tensor) else item for name, item in inner.items()}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())  # type: ignore[attr-defined,no-any-return]


def with_class_of(original: Tensor, plain: Tensor) -> Tensor:
    """`plain` as a leaf of the same class and attributes as `original`."""
    if isinstance(original, FakeTensor):
        kind = torch.nn.Parameter if isinstance(original, torch.nn.Parameter) else Tensor
        return Tensor._make_subclass(kind, plain, original.requires_grad)
    if is_wrapper(original) or type(original) is Tensor:
        leaf = plain.requires_grad_(original.requires_grad)
    else:
        leaf = Tensor._make_subclass(type(original), plain, original.requires_grad)
    vars(leaf).update({**vars(original), **vars(leaf)})
    return leaf


def sparse_coo(indices: Tensor, values: Tensor, shape: Sequence[int], *, coalesced: bool) -> Tensor:
    """Built without reading either part."""
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(  # type: ignore[no-any-return]
        indices.shape[0],
        values.dim() - 1,
        shape,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=_CPU,
    )._coalesced_(coalesced)


def sparse_compressed(parts: Sequence[Tensor], shape: Sequence[int], layout: torch.layout) -> Tensor:
    """From compressed indices, plain indices and values, without reading any."""
    return torch.sparse_compressed_tensor(
        parts[0], parts[1], parts[2], tuple(shape), layout=layout, device=_CPU, check_invariants=False
    )


def nested_rows(buffer: Tensor, lengths: Sequence[int], width: int) -> Tensor:
    """A nested tensor of `(length, width)` matrices, packed in a flat `buffer`."""
    sizes = torch.tensor([[length, width] for length in lengths], device=_CPU)
    strides = torch.tensor([[width, 1]] * len(lengths), device=_CPU)
    counts = sizes[:, 0] * width
    return torch._nested_view_from_buffer(buffer, sizes, strides, counts.cumsum(0) - counts)


def nested_sizes(tensor: Tensor) -> list[list[int]]:
    return tensor._nested_tensor_size().tolist()
