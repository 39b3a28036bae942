"""Versions of the architectures that are small enough to really run."""

import re

from torchtailor.sources.settings import with_settings

LAYERS, VOCABULARY = 4, 1024
_DEPTHS = re.compile(r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth")
# The most that a setting may be, by its name.
_LIMITS = {
    r"(\w+_)?hidden_size|d_model|n_embd|dim|(emb|embed|embedding)_(dim|size)": 128,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_ff|dff|d_inner|n_inner|hidden_dim": 384,
    r"(num_|n_|encoder_|decoder_)(attention_|key_value_|kv_)?heads?": 4,
    r"(num|n|moe_num)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"(\w+_)?vocab(_\w+)?": VOCABULARY,
}


def shrunk_config(config, narrow=True):
    """A few narrow layers, or else one of full width. Not every architecture's constraints survive that."""
    document = _shrunk(config.to_dict(), narrow)
    return type(config).from_dict(document)


def _shrunk(document, narrow):
    sizes = {name: value for name, value in document.items() if type(value) is int}
    most = LAYERS if narrow else 1
    depths = {
        name: min(value, most) for name, value in sizes.items() if _DEPTHS.fullmatch(name) and value > 0
    }
    document = with_settings(document, document, depths)
    for name, value in document.items():
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            document[name] = _shrunk(value, narrow)
        elif name.endswith("layerdrop"):  # An estimate keeps every layer, and says so. A real run may not.
            document[name] = 0.0
        elif name == "depths":
            document[name] = [min(depth, 2) for depth in value]
        elif name in sizes and "depths" not in document and (narrow or re.search("vocab|token_i", name)):
            document[name] = _narrowed(name, value)
    return document


def _narrowed(name, value):
    if name.endswith(("token_id", "token_index")):
        return value % VOCABULARY
    return min([value, *(limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))])
