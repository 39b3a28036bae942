"""Finds a model's weights in safetensors or a file of `torch.save`, and reads no more of it than is used."""

import contextlib
import functools
import json
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtailor._torch.sharding import buffer_initialiser
from torchtailor.errors import InputError, PlanError, TailorError
from torchtailor.graph.state import model_tensors
from torchtailor.passes.key_conversions import conversions_for, without_adapters
from torchtailor.passes.mapped_files import Extent, MappedFile
from torchtailor.records.files import existing
from torchtailor.units import format_shape

_UNSET = -(2**7)
_DTYPES = {"BOOL": torch.bool, "BF16": torch.bfloat16, "C64": torch.complex64}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_DTYPES |= {f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)}
_DTYPES |= {f"{k}{n}": getattr(torch, f"{'u' * (k == 'U')}int{n}") for k in "IU" for n in (8, 16, 32, 64)}


class StoredWeight(NamedTuple):
    tensor: Tensor
    extent: Extent | None = None
    """Where in a file it lies, just as it is."""

    def unmap(self) -> None:
        """Give back the memory that reading it took."""
        if self.extent:
            self.extent.unmap()


@contextlib.contextmanager
def reading(checkpoint: Any) -> Iterator[Path]:
    """Give a checkpoint's path, and name it in whatever goes wrong."""
    if not isinstance(checkpoint, (str, os.PathLike)) or not (path := existing(checkpoint)):
        raise InputError(f"There is no checkpoint at {str(checkpoint)!r:.200}.")
    try:
        with torch.no_grad():
            yield path
    except TailorError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read the checkpoint {path}: {type(error).__name__}: {error}") from error


def stored_names(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers, by their first names."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    buffers = {name: buffer for name, buffer in model.named_buffers() if id(buffer) in saved}
    return {**dict(model.named_parameters()), **buffers}


def stored_tensors(
    model: nn.Module, tensors: Mapping[str, Tensor], path: Path, optional: Collection[str] = ()
) -> Iterator[tuple[str, StoredWeight]]:
    """Yield the checkpoint's value for each of these tensors, by name. First check that it has them all."""
    stored = _open(path)
    renamed, conversions = conversions_for(model, list(stored))
    blanks = [convert(lambda key: stored[key].tensor.to("meta")) for convert in conversions]
    found = {name: stored[key].tensor for name, key in renamed.items()}
    found |= {name: tensor for made in blanks for name, tensor in made.items()}
    keys = keys_for(model, tensors, {key: tuple(t.shape) for key, t in found.items()}, path, optional)
    for name, key in keys.items():
        own, theirs = tensors[name].dtype, found[key].dtype
        if own != theirs and own.is_floating_point and (theirs.itemsize == 1 or not theirs.is_floating_point):
            raise PlanError(
                f"In the checkpoint {path}, {name!r} is quantised ({theirs}), and the model's is not."
            )
    names = {key: name for name, key in keys.items()}
    _require_ties(model, {name: stored[key] for name, key in renamed.items()}, path)
    for convert, made in zip(conversions, blanks, strict=True):
        if names.keys() & made:
            used: list[StoredWeight] = []
            results = convert(functools.partial(_read, stored, used))
            yield from (
                (names.pop(key), StoredWeight(result)) for key, result in results.items() if key in names
            )
            for each in used:
                each.unmap()
    yield from ((name, stored[renamed[key]]) for key, name in names.items())


def _require_ties(model: nn.Module, stored: Mapping[str, StoredWeight], path: Path) -> None:
    """Raise if the checkpoint has different values for tensors that are one in the model."""
    firsts: dict[int, str] = {}
    for alias, tensor in model.state_dict(keep_vars=True).items():
        if (name := without_adapters(alias)) in stored and (
            first := firsts.setdefault(id(tensor), name)
        ) != name:
            are_equal = torch.equal(stored[first].tensor, stored[name].tensor)
            stored[first].unmap()
            stored[name].unmap()
            if not are_equal:
                raise PlanError(
                    f"The model ties {name!r} to {first!r}, and the checkpoint {path} has different "
                    "values for them. Give each a parameter of its own, and make the plan again."
                )


def _read(stored: Mapping[str, StoredWeight], used: list[StoredWeight], key: str) -> Tensor:
    used.append(stored[key])
    return stored[key].tensor


def _open(path: Path) -> dict[str, StoredWeight]:
    if path.is_file() and path.suffix != ".safetensors":
        tensors = _flattened(torch.load(path, map_location="cpu", mmap=True, weights_only=True))
        return {key: StoredWeight(tensor) for key, tensor in tensors.items()}
    files = sorted(path.glob("*.safetensors"), key=_rank) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} holds neither a distributed checkpoint nor .safetensors files.")
    found: dict[str, tuple[Path, StoredWeight]] = {}
    for file in files:
        for key, stored in _safetensors(file):
            first, _ = found.setdefault(key, (file, stored))
            if first != file and _rank(first)[:2] == _rank(file)[:2]:
                raise InputError(
                    f"Both {first} and {file.name} have {key!r}. Name one, or move the other away."
                )
    return {key: stored for key, (_, stored) in found.items()}


def _rank(file: Path) -> tuple[int, bool, str]:
    """Put a variant such as `model.fp16.safetensors` last, and shards after a whole file."""
    return len(file.suffixes), "-of-" in file.name, file.name


def _safetensors(path: Path) -> Iterator[tuple[str, StoredWeight]]:
    """Yield a file's tensors. The format's own package does not tell where in the file they lie."""
    file = MappedFile(path.open("rb", buffering=0), str(path), is_private=True)
    start = 8 + int.from_bytes(file.memory[:8], "little")
    if start > len(file.memory):
        raise InputError(f"{path} is no safetensors file. Is it a pointer of Git LFS?")
    for key, entry in json.loads(file.memory[8:start]).items():
        if key != "__metadata__":
            (first, last), shape, dtype = entry["data_offsets"], entry["shape"], _DTYPES[entry["dtype"]]
            if (
                first < 0
                or start + last > len(file.memory)
                or last - first != math.prod(shape) * dtype.itemsize
            ):
                raise InputError(f"{path} is cut short or damaged at {key!r}. Download or save it again.")
            extent = Extent(file, start + first, last - first) if last > first else None
            data = extent.tensor().view(dtype) if extent else torch.empty(0, dtype=dtype, device="cpu")
            yield key, StoredWeight(data.view(shape), extent)


def _flattened(value: Any, prefix: str = "") -> dict[str, Tensor]:
    if isinstance(value, Mapping):
        return {k: v for key, item in value.items() for k, v in _flattened(item, f"{prefix}{key}.").items()}
    return {prefix[:-1]: value} if isinstance(value, Tensor) else {}


def keys_for(
    model: nn.Module,
    tensors: Mapping[str, Tensor],
    shapes: Mapping[str, tuple[int, ...]],
    path: Path,
    optional: Collection[str] = (),
) -> dict[str, str]:
    """Find each of the model's tensors in a checkpoint.

    Each tensor's key: any name of a tied tensor, and for all perhaps a prefix such as `model.`.
    """
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        aliases[id(tensor)] += dict.fromkeys((without_adapters(name), name))
    names = {name: aliases[id(tensor)] for name, tensor in tensors.items()}
    first = next(iter(names.values()), [])
    prefixes = {key.removesuffix(name) for key in shapes for name in first if key.endswith(f".{name}")}
    attempts = {prefix: _matches(names, shapes, prefix) for prefix in ("", *sorted(prefixes))}
    complete = [prefix for prefix, keys in attempts.items() if len(keys) == len(names)]
    if len(complete) > 1 and "" not in complete:
        raise InputError(
            f"{path} holds the model under both {complete[0]!r} and {complete[1]!r}. Save one alone."
        )
    keys = max(attempts.values(), key=len)
    for name, tensor in tensors.items():
        if name not in keys and name in optional:
            continue
        if name not in keys:
            hint = ", and a new head or adapter must be given its values first" * tensor.is_meta
            raise PlanError(f"The checkpoint {path} lacks {name!r}. It must be of the same model{hint}.")
        if shapes[keys[name]] != tuple(tensor.shape):
            found, wanted = format_shape(shapes[keys[name]]), format_shape(tuple(tensor.shape))
            raise PlanError(f"In the checkpoint {path}, {name!r} is {found}, but the model's is {wanted}.")
    return keys


def _matches(names: Mapping[str, list[str]], keys: Collection[str], prefix: str) -> dict[str, str]:
    return {
        name: prefix + alias for name, aliases in names.items() for alias in aliases if prefix + alias in keys
    }


def materialise_buffers(model: nn.Module, device: torch.device) -> None:
    """Have the model compute its non-persistent buffers, which no checkpoint holds."""
    saved = {id(tensor) for tensor in stored_names(model).values()}
    slots = {
        slot: tensor
        for slot, tensor in model_tensors(model).items()
        if slot.kind != "parameter" and tensor.is_meta
    }
    made = {id(old): torch.full_like(old, _marker(old), device=device) for old in slots.values()}
    for slot, old in slots.items():
        slot.table(model)[slot.attribute] = made[id(old)]
    unsaved = [slot for slot, old in slots.items() if id(old) not in saved]
    for path in dict.fromkeys(slot.module for slot in unsaved):
        if initialise := buffer_initialiser(model, path):
            with torch.random.fork_rng(devices=[]):
                initialise(model.get_submodule(path))
    for slot in unsaved:
        tensor = slot.table(model)[slot.attribute]
        if tensor.numel() and (tensor == torch.full_like(tensor, _marker(tensor))).all():
            raise PlanError(
                f"{slot.name!r} is on `meta`, and checkpoints leave it out. Give it its value before "
                "`apply`, or make it a persistent buffer."
            )


def _marker(tensor: Tensor) -> Any:
    """A value that no initialiser gives to a whole buffer."""
    return _UNSET if tensor.dtype.is_signed else 1
