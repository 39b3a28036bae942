"""What the manual's fragments take for granted: small stand-ins for the reader's own models and data."""

import torch
import transformers
from torch import nn

import torchtailor as tt
from support.cli import run_cli
from support.parallel import llama, tokens
from support.tile_models import imported, vae


def _training():
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (4, 16))]
    arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=4)
    return {"model": llama(1, 32), "arguments": arguments, "data": data, "Trainer": transformers.Trainer}


def _pipeline():
    diffusers = imported("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "layers_per_block": 1}
    unet = diffusers.UNet2DModel(8, 4, 4, block_out_channels=(8,), norm_num_groups=4, **blocks)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    pipeline.register_modules(vae=vae((8, 8), 1, 4))
    return pipeline


def readme():
    model, arguments, data, trainer = _training().values()
    return {
        "trainer": trainer(model, arguments, train_dataset=data),
        "pipe": _pipeline(),
        "latents": torch.randn(1, 4, 16, 16),
    }


def measuring():
    return _training()


def offloading():
    llama(8, 128).save_pretrained("weights")
    prompt = {"input_ids": tokens(1, 8)["input_ids"]}
    return {"weights": "weights", "prompt": prompt, "longest_prompt": prompt, "budget": "3MiB"}


def trainers():
    lightning = imported("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1))

        def training_step(self, batch, index):
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    loader = torch.utils.data.DataLoader(torch.randn(8, 8), batch_size=4)
    return {"lightning": lightning, "module": Module(), "loader": loader, "largest_batch": torch.randn(4, 8)}


def quantization():
    """The plan is for a small model here, since the page's own is never loaded."""
    llama(1, 64).bfloat16().save_pretrained("small")
    step = "--quantize", "nf4+double", "--lora", "16:all-linear", "--train", "--loss-only", "--seq", 32
    assert run_cli("fit", "small", *step, "--budget", "1GiB", "--json", "plan.json").code == 0
    return {"name": "small", "tt": tt}


STAND_INS = {
    "README.md": readme,
    "measuring.md": measuring,
    "offloading.md": offloading,
    "quantization.md": quantization,
    "trainers.md": trainers,
}
