"""Find a model's config, on disk or on the Hugging Face hub, and hand it to the library that it is for."""

import re
from collections.abc import Callable
from pathlib import Path

from torchtailor.errors import InputError
from torchtailor.records.files import Document, read_json
from torchtailor.sources import diffusion, transformer, vision
from torchtailor.sources.request import CONFIG_FILES, Request, require
from torchtailor.sources.settings import check_depths
from torchtailor.sources.step import Step
from torchtailor.units import parse_dtype

# A key that only one library writes in its configs.
_LIBRARIES: dict[str, Callable[[Document, Request], Step]] = {
    "model_type": transformer.from_config,
    "_class_name": diffusion.from_config,
    "architecture": vision.from_timm_config,
}
_FILES = (*CONFIG_FILES, "adapter_config.json")
# What a browser's address bar adds to an id.
_HUB_URL = re.compile(
    r"^(https?://)?(huggingface|hf)\.co/|/(tree|blob|resolve)/main\b|/config\.json.*|[?#].*"
)
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?P<folder>(?:/\w[\w.-]*)*)/?", re.ASCII)
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".onnx", ".gguf")
_KINDS = (
    "MODEL is a Hugging Face id, folder or config.json, timm:NAME, torchvision:NAME, "
    "file.py:factory, package.module:factory or a .pt2 file."
)


def from_config(request: Request) -> Step:
    path = _find_config(request.model)
    config = read_json(path)
    if "peft_type" in config:
        raise InputError(
            f"{request.model} is an adapter, not a model. Name its base model, "
            f"{config.get('base_model_name_or_path')!r:.200}, and add --lora RANK[:TARGETS]."
        )
    check_depths(config)
    for key, build in _LIBRARIES.items():
        if isinstance(config.get(key), str):
            step = build(config, request)
            if method := _quantisation(config):
                step.assumptions.append(
                    f"The checkpoint is quantised ({method}), but is sized here as if it were not: "
                    f"its weights as {parse_dtype(step.dtype)}, with no work to unpack them."
                )
            return step
    raise InputError(f'{path} is not a model\'s config: it has no "model_type". {_KINDS}')


def _quantisation(config: Document) -> str | None:
    """The method's name. A part of a composite model may be quantised alone."""
    for part in (config, *config.values()):
        for key in _QUANTISATION_KEYS if isinstance(part, dict) else ():
            if isinstance(settings := part.get(key), dict) and settings:
                return f"{settings.get('quant_method') or key!s:.40}"
    return None


def _find_config(model: str) -> Path:
    path = Path(model).expanduser()
    if model and path.is_dir():
        if found := next((path / name for name in _FILES if (path / name).is_file()), None):
            return found
        raise InputError(f"The folder {model} has no config.json. {_KINDS}")
    if path.suffix in _WEIGHT_SUFFIXES:
        raise InputError(f"{model} names weights, which do not describe a PyTorch model. {_KINDS}")
    if model and path.exists():
        return path
    name = model.strip()
    name = _HUB_URL.sub("", name) if _HUB_URL.match(name) else name
    hub_id = _HUB_ID.fullmatch(name)
    if not hub_id or name.endswith(".json"):
        raise InputError(f"There is no file or folder {model!r}. {_KINDS}")
    return _download_config(hub_id["repo"], hub_id["folder"].lstrip("/"))


def _download_config(repo: str, folder: str) -> Path:
    hub = require("huggingface_hub", f"{repo!r} is not a local path, and reading the Hugging Face hub")
    from huggingface_hub import errors

    for name in _FILES:
        try:
            return Path(hub.hf_hub_download(repo, name, subfolder=folder or None))
        except errors.GatedRepoError:
            raise InputError(
                f"{repo} is gated. Accept its terms on the hub and run `hf auth login`, "
                "or give the path of its config.json."
            ) from None
        except errors.LocalEntryNotFoundError:
            raise InputError(
                f"Cannot find {repo!r}: it is not a local path, and the Hugging Face hub is out of reach or "
                f"refused it. Check the name and the connection. {_KINDS}"
            ) from None
        except errors.EntryNotFoundError:
            continue
        except errors.HfHubHTTPError as error:
            raise InputError(
                f"Cannot find {repo!r}: it is not a local path, and the Hugging Face hub answered "
                f"{error.response.status_code}. Check the name, or log in if it is private. {_KINDS}"
            ) from None
    raise InputError(f"Cannot find a config.json for {repo!r}, on disk or on the Hugging Face hub. {_KINDS}")
