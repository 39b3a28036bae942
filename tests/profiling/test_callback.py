import pytest
import torch

import torchtailor as tt
from support.watching import macs_by_module, process_state
from support.zoo import TOKENS, hf_model

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

IDS = torch.arange(3, 11)


def trainer_with(callback, folder, **settings):
    model = hf_model("AutoModelForCausalLM", "gpt2", n_embd=16, n_layer=1, n_head=2, **TOKENS)
    data = [{"input_ids": IDS, "labels": IDS}] * 16
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=4,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    return transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data[:2], callbacks=[callback]
    )


def test_it_profiles_the_chosen_steps_without_the_evaluation_between(tmp_path, capsys):
    callback, before = tt.ProfilerCallback(first_step=1, last_step=2), process_state()
    trainer = trainer_with(callback, tmp_path, eval_strategy="steps", eval_steps=1)
    with pytest.raises(tt.TailorError, match="begins at step 1"):
        _ = callback.profile
    trainer.train()
    batch = {"input_ids": IDS.repeat(2, 1), "labels": IDS.repeat(2, 1)}
    expected = tt.estimate(trainer.model, (), batch, train=True, accumulate=2)
    profile = callback.profile
    assert macs_by_module(profile) == macs_by_module(expected)
    assert (profile.measurement.steps, profile.measurement.samples, profile.step.optimizer) == (2, 4, "AdamW")
    assert capsys.readouterr().out.count("Measured step") == 1
    assert process_state() == before
    assert "training_step" not in vars(trainer)


def test_it_takes_a_deepspeed_config(tmp_path):
    report = tmp_path / "report.txt"
    config = {"flops_profiler": {"enabled": True, "profile_step": 3, "output_file": str(report)}}
    trainer_with(tt.ProfilerCallback(config=config), tmp_path).train()
    assert "c_attn" in report.read_text()


@pytest.mark.parametrize("culprit", ["backward", "optimizer"])
def test_nothing_stays_hooked_when_a_step_raises(culprit, tmp_path):
    def fail(*_):
        raise MemoryError

    trainer, before = trainer_with(tt.ProfilerCallback(first_step=0), tmp_path), process_state()
    if culprit == "backward":
        trainer.model.lm_head.weight.register_hook(fail)
    else:
        trainer.create_optimizer().register_step_pre_hook(fail)
    with pytest.raises(MemoryError):
        trainer.train()
    assert process_state() == before
