"""The zoo's kinds of model at sizes fit for a GPU. `GPU_ZOO[name]()` gives `(model, args, kwargs)`.

They can be built under any default device. The inputs are real CPU tensors.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.zoo import hf_model, text_batch, torchvision_models


def noise(*shape):
    return torch.randn(shape, device="cpu")


def text(batch, length, vocabulary, padded=True):
    with torch.device("cpu"):
        inputs = text_batch(batch, length, vocabulary)
    return inputs if padded else {"input_ids": inputs["input_ids"], "labels": inputs["input_ids"].clone()}


def resnet50():
    return torchvision_models().resnet50(), (noise(32, 3, 224, 224),), {}


def mobilenet_v3():
    return torchvision_models().mobilenet_v3_large(), (noise(64, 3, 224, 224),), {}


def vit():
    return torchvision_models().vit_b_16(), (noise(24, 3, 224, 224),), {}


def swin():
    return torchvision_models().swin_t(), (noise(24, 3, 224, 224),), {}


def unet():
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(192, 384, 768),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=768,
    )
    return model, (noise(4, 4, 64, 64), torch.arange(4, device="cpu") * 100, noise(4, 77, 768)), {}


def gpt2():
    return hf_model("AutoModelForCausalLM", "gpt2"), (), text(4, 512, 50_257)


def gpt2_lora():
    peft = pytest.importorskip("peft")
    model, args, kwargs = gpt2()
    config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model, config), args, kwargs


def bert():
    return hf_model("AutoModelForMaskedLM", "bert"), (), text(8, 384, 30_522)


DECODER = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 32_000}


def llama():
    model = hf_model("AutoModelForCausalLM", "llama", num_hidden_layers=8, intermediate_size=3584, **DECODER)
    return model, (), text(2, 2048, 32_000, padded=False)


def t5():
    model = hf_model("AutoModelForSeq2SeqLM", "t5", decoder_start_token_id=0)
    return model, (), {**text(8, 512, 32_000), "labels": text(8, 114, 32_000, padded=False)["labels"]}


def mixtral():
    model = hf_model(
        "AutoModelForCausalLM", "mixtral", num_hidden_layers=3, intermediate_size=2048, **DECODER
    )
    return model, (), text(2, 1024, 32_000)


def whisper():
    labels = text(8, 128, 50_000, padded=False)["labels"]
    model = hf_model("AutoModelForSpeechSeq2Seq", "whisper")
    return model, (), {"input_features": noise(8, 80, 3000), "labels": labels}


def mamba():
    model = hf_model("AutoModelForCausalLM", "mamba", hidden_size=768, num_hidden_layers=2)
    return model, (), text(16, 48, 50_000)


def lstm():
    return nn.LSTM(512, 1024, num_layers=3, bidirectional=True, dropout=0.1), (noise(200, 64, 512),), {}


def transformer_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True), 6)
    padding = torch.arange(512, device="cpu") >= 512 - 20 * torch.arange(16, device="cpu")[:, None]
    return model, (noise(16, 512, 768),), {"src_key_padding_mask": padding}


GPU_ZOO = {
    build.__name__: build
    for build in (
        *(resnet50, mobilenet_v3, vit, swin, unet),
        *(gpt2, gpt2_lora, bert, llama, t5, mixtral, whisper, mamba),
        *(lstm, transformer_encoder),
    )
}


def tolerances(model, step):
    """For the peak and for reserved memory.

    `max_memory_allocated` also counts what is left of blocks that were too tight to split. cuDNN's choice of
    engine is a guess. A fused encoder layer's scratch is replayed as one block, where it really is several.
    """

    def has(*kinds):
        return any(isinstance(module, kinds) for module in model.modules())

    if has(nn.BatchNorm2d, nn.RNNBase):
        return 0.06, 0.12
    return 0.03, 0.15 if has(nn.TransformerEncoder) and not step else 0.06


class PublishedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(768, 3 * 768, bias=False), nn.Linear(768, 768)
        self.mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU(approximate="tanh"), nn.Linear(3072, 768))
        self.norms = nn.ModuleList([nn.LayerNorm(768), nn.LayerNorm(768)])
        self.drop = nn.Dropout(0.1)

    def attend(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, x):
        x = self.drop(self.attend(self.norms[0](x))) + x
        return self.drop(self.mlp(self.norms[1](x))) + x


class PublishedGpt2(nn.Module):
    """As described for the A100 runs in rasbt/LLMs-from-scratch, ch05/10_llm-training-speed."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50_257, 768), nn.Embedding(1024, 768)
        self.body = nn.Sequential(nn.Dropout(0.1), *(PublishedBlock() for _ in range(12)), nn.LayerNorm(768))
        self.head = nn.Linear(768, 50_257, bias=False)

    def forward(self, ids, labels):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return F.cross_entropy(self.head(self.body(x)).flatten(0, 1), labels.flatten())
