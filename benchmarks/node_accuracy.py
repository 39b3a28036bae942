"""The costs that `annotate` puts on nodes, added up, against a real run and against `estimate`.

    python benchmarks/node_accuracy.py [--all]

It takes one of each family of torchvision's classifiers, or with `--all` every one, and GPT-2 small.
Exits 1 if saved bytes are more than 0.1% off, or MACs differ at all.
"""

import sys
import time
from pathlib import Path

import torch
import torchvision
import transformers

import torchtailor as tt

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.saved import really_saved

FAMILIES = (
    *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s", "googlenet"),
    *("inception_v3", "maxvit_t", "mnasnet1_0", "mobilenet_v2", "mobilenet_v3_large", "regnet_y_400mf"),
    *("resnet50", "resnext50_32x4d", "shufflenet_v2_x1_0", "squeezenet1_1", "swin_t", "swin_v2_t"),
    *("vgg11_bn", "vit_b_32"),
)


def classifier(name):
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    size = 299 if name == "inception_v3" else 224
    return torchvision.models.get_model(name, **options), (torch.randn(2, 3, size, size),), {}


def gpt2(attention):
    config = transformers.GPT2Config(use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    ids = torch.randint(config.vocab_size, (2, 128))
    return model, (), {"input_ids": ids, "labels": ids.clone()}


def compare(name, graph, model, args, kwargs):
    costs = [node.meta["cost"] for node in tt.annotate(graph, args, kwargs).graph.nodes]
    saved = sum(cost.saved_inputs + cost.saved_intermediates + cost.saved_outputs for cost in costs)
    real = really_saved(graph, args, kwargs)
    same_macs = (
        sum(cost.macs.total for cost in costs) == tt.estimate(model, args, kwargs, train=True).macs.total
    )
    print(f"{name:34}{saved:>14,}{real:>14,}{saved / real - 1:>+9.3%}  {'equal' if same_macs else 'DIFFER'}")
    return same_macs and abs(saved / real - 1) <= 0.001


def time_op_cost():
    weight = torch.nn.Parameter(torch.empty(1024, 1024, device="meta"))
    inputs = [torch.empty(rows, 1024, device="meta", requires_grad=True) for rows in range(1, 501)]
    for label in ("a new shape", "a shape seen before"):
        start = time.process_time()
        for x in inputs:
            tt.op_cost(torch.nn.functional.linear, (x, weight))
        print(f"op_cost of F.linear, {label}: {(time.process_time() - start) / len(inputs) * 1e3:.2f} ms")


def main():
    names = torchvision.models.list_models(torchvision.models) if "--all" in sys.argv else FAMILIES
    print(f"{'':34}{'saved: nodes':>14}{'autograd':>14}{'error':>9}  MACs")
    results = []
    for name in names:
        model, args, kwargs = classifier(name)
        results.append(
            compare(f"{name}, symbolic_trace", torch.fx.symbolic_trace(model), model, args, kwargs)
        )
    cases = {"resnet50": classifier("resnet50"), "gpt2 eager": gpt2("eager"), "gpt2 sdpa": gpt2("sdpa")}
    for name, (model, args, kwargs) in cases.items():
        graph = torch.export.export(model, args, kwargs).module()
        results.append(compare(f"{name}, export", graph, model, args, kwargs))
    time_op_cost()
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
