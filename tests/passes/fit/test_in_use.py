"""A fitted model inside the tools that people train with."""

import copy

import pytest
import torch

import torchtailor as tt
from support import fitted_ranks
from support.fitting import slow
from support.ranks import run_on_ranks

PLANS = {"checkpoint": ("checkpoint", "min", 16), "fit": ("fit", "1200KiB", 2000)}
CASES = {
    f"{name} {wrap.__name__}": (fitted_ranks.trains_alike, wrap, *plan)
    for name, plan in PLANS.items()
    for wrap in (fitted_ranks.with_ddp, fitted_ranks.with_fsdp, fitted_ranks.with_fsdp_inside_blocks)
}


@slow
def test_under_ddp_and_fsdp_on_two_ranks():
    run_on_ranks(2, CASES)


@pytest.fixture
def pretrained():
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    try:
        no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **no_dropout)
    except OSError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    model.config.use_cache = False
    return transformers, model


@slow
def test_under_the_trainer(pretrained, tmp_path):
    transformers, model = pretrained
    model.transformer.wte.requires_grad_(False)  # or its gradient would set the peak at these small sizes
    rows = [torch.randint(1000, (length,)) for length in (96, 60, 40, 72, 96, 33, 50, 50)]

    def collate(batch):
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
        mask = (torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in batch])).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}

    def train(model):
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
        sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 1, "num_train_epochs": 1}
        settings = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            optim="sgd",
            learning_rate=1e-2,
            remove_unused_columns=False,
            **quiet,
            **sizes,
        )
        trainer = transformers.Trainer(model, settings, collate, train_dataset=rows, eval_dataset=rows[:2])
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return trainer, [*losses, trainer.evaluate()["eval_loss"]]

    plan = tt.fit(model, (), collate(rows[:2]), train=True, optimizer="sgd", budget="min", loss_only=True)
    assert plan.rewrites or plan.recomputation.blocks
    fitted = plan.apply(copy.deepcopy(model))
    (trainer, losses), (_, expected) = train(fitted), train(model)
    assert len(losses) == 5 and losses == pytest.approx(expected, rel=1e-4)
    prompt = {"input_ids": rows[0][None, :8], "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(fitted.eval().generate(**prompt), model.eval().generate(**prompt))
    trainer.save_model(tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), fitted.state_dict())
