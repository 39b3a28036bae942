"""ResNet-50 and BERT-base through ONNX Runtime, one kind of op left to PyTorch, beside plain PyTorch.

    python benchmarks/splitting_backends.py

Times are CPU time on one thread, the least of five interleaved calls. Exits 1 if the results differ.
"""

import time

import torch
import torchvision
import transformers

import torchtailor as tt

aten = torch.ops.aten


def resnet50():
    return torchvision.models.resnet50(), {"x": torch.randn(1, 3, 224, 224)}, aten.max_pool2d


def bert():
    mask = (torch.arange(128) < 100).long()[None]
    inputs = {"input_ids": torch.randint(30_000, (1, 128)), "attention_mask": mask}
    return transformers.BertModel(transformers.BertConfig()), inputs, aten.gelu


def seconds(model, inputs):
    start = time.process_time()
    model(**inputs)
    return time.process_time() - start


@torch.no_grad()
def compare(build):
    model, inputs, refused = build()
    plan = tt.split(model.eval(), (), inputs, exclude=[refused], backend="onnxruntime")
    split = plan.apply(model)
    expected, found = (module(**inputs) for module in (model, split))
    if not torch.is_tensor(expected):
        expected, found = expected.last_hidden_state, found.last_hidden_state
    error = float((found - expected).abs().max() / expected.abs().max())
    rounds = [(seconds(model, inputs), seconds(split, inputs)) for _ in range(5)]
    plain, offloaded = map(min, zip(*rounds, strict=True))
    print(
        f"{build.__name__}: {len(plan.parts)} parts, left {sorted({op.op for op in plan.left_behind})}, "
        f"error {error:.1e} of the largest output, {offloaded * 1e3:.0f} ms against {plain * 1e3:.0f} ms "
        f"({offloaded / plain:.2f}x)",
        flush=True,
    )
    return error < 1e-4


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    raise SystemExit(not all([compare(resnet50), compare(bert)]))
