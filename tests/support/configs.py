"""Small transformers configs on disk."""

import json

import pytest

from support.zoo import SMALL, TOKENS

TEXT = {**SMALL, **TOKENS, "pad_token_id": 0, "num_hidden_layers": 2}
IMAGE = {**SMALL, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8}
SEQ2SEQ = {
    **TOKENS,
    **{f"{half}_{name}": 1 for half in ("encoder", "decoder") for name in ("layers", "attention_heads")},
    "d_model": 16,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
}


def config_folder(folder, architecture, settings):
    transformers = pytest.importorskip("transformers")
    model_type = getattr(transformers, architecture).config_class.model_type
    config = {"model_type": model_type, "architectures": [architecture], **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
