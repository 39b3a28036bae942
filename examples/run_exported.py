"""Runs what `plan.export` wrote, with torch and ONNX Runtime only. Copy it into your own project.

    from run_exported import Exported

    model = Exported("resnet50")
    logits = model(images)

Dicts, tuples and lists come back as such, and any other object as a namespace of its attributes.
"""

import json
import types
from pathlib import Path

import onnxruntime
import torch


class Exported:
    def __init__(self, folder, module="", providers=("CPUExecutionProvider",)):
        """`module` names a piece, for a model that does not export whole."""
        folder = Path(folder)
        manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
        if (manifest["kind"], manifest["version"]) != ("split-manifest", 1):
            raise ValueError(f"{folder} is not a split of format version 1.")
        programs = {each["module"]: each for each in reversed(manifest["pieces"] or [manifest])}
        if module not in programs:
            raise ValueError(f"Choose module= from {sorted(programs)}.")
        self.program = program = programs[module]
        self.state = torch.load(folder / program["state"], weights_only=True) if program["state"] else {}
        self.parts = [load_part(folder, part, providers) for part in program["parts"]]

    @torch.no_grad()
    def __call__(self, *args, **kwargs):
        program, values = self.program, dict(self.state)
        given = dict(zip(program["arguments"], args, strict=False)) | kwargs
        if len(given) < len(args) + len(kwargs) or given.keys() - program["arguments"].keys():
            raise TypeError(f"The model was exported for the arguments {list(program['arguments'])}.")
        for name, tree in program["arguments"].items():
            if name in given or tree.keys().isdisjoint(("constant", "other")):
                take(tree, given[name], values)
        self.check(values)
        for part, run in zip(program["parts"], self.parts, strict=True):
            results = iter(run(*(values[each["name"]] for each in part["inputs"])))
            values |= {each["name"]: next(results) for each in part["outputs"]}
            for name in part["written"]:
                values[name].copy_(next(results))
        self.state |= {name: values[source] for name, source in program["updates"].items()}
        return give(program["result"], values)

    def check(self, values):
        sizes = {}
        for each in self.program["inputs"]:
            name, tensor = each["name"], values[each["name"]]
            fits = str(tensor.dtype) == f"torch.{each['dtype']}" and tensor.dim() == len(each["shape"])
            for size, wanted in zip(tensor.shape, each["shape"], strict=False):
                if wanted in self.program["sizes"]:
                    least, most = self.program["sizes"][wanted]
                    fits &= sizes.setdefault(wanted, size) == size and least <= size <= (most or size)
                else:
                    fits &= size == wanted or isinstance(wanted, str)
            if not fits:
                raise ValueError(
                    f"{name} must be {each['dtype']} {each['shape']} {self.program['sizes'] or ''}"
                )
            if not self.program["writes_inputs"]:
                values[name] = laid_out(tensor, each["order"])


def load_part(folder, part, providers):
    if part["runtime"] == "torch":
        return torch.export.load(folder / part["file"]).module()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The parts take turns.
    session = onnxruntime.InferenceSession(folder / part["file"], options, providers)
    used = {each.name for each in session.get_inputs()}

    def run(*tensors):
        feed = {f"input_{n}": t.numpy(force=True) for n, t in enumerate(tensors) if f"input_{n}" in used}
        results = list(map(torch.from_numpy, session.run(None, feed) if session.get_outputs() else ()))
        outputs = [laid_out(t, each["order"]) for t, each in zip(results, part["outputs"], strict=False)]
        return outputs + results[len(outputs) :]

    return run


def laid_out(tensor, order):
    """A later `view` relies on the order in memory that PyTorch would have given."""
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def take(tree, value, values):
    [(kind, content)] = tree.items()
    if kind == "tensor" and values.setdefault(content, value) is not value:
        raise ValueError(f"The model was exported with {content} passed twice.")
    if kind == "constant" and value != content:
        raise ValueError(f"The model was exported for {content!r}, not {value!r}.")
    if (
        kind == "other"
        and " at 0x" not in content
        and content not in (repr(value)[:80], type(value).__name__)
    ):
        raise ValueError(f"The model was exported for {content}, not {value!r}.")
    if kind in ("tuple", "list"):
        for branch, item in zip(content, value, strict=True):
            take(branch, item, values)
    if kind == "dict" and len(value) != len(content):
        raise ValueError(f"The model was exported for the keys {[key for key, _ in content]}.")
    if kind in ("dict", "object"):
        for key, branch in content:
            take(branch, value[key] if kind == "dict" else getattr(value, key), values)


def give(tree, values):
    [(kind, content)] = tree.items()
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(give(branch, values) for branch in content)
    if kind in ("dict", "object"):
        items = {key: give(branch, values) for key, branch in content}
        return items if kind == "dict" else types.SimpleNamespace(**items)
    return values[content] if kind == "tensor" else content
