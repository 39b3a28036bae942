"""Fits a small GPT's training step into a quarter of its memory, then runs it to check the promise."""

import torch
from gpt import GPT

import torchtailor as tt


def main() -> None:
    model = GPT(vocabulary=8192, context=256, width=128, heads=4, depth=4)
    torch.nn.init.normal_(model.tokens.weight, std=0.02)
    ids, labels = torch.randint(8192, (8, 256)), torch.randint(8192, (8, 256))
    step = {"train": True, "optimizer": "adamw"}

    budget = tt.estimate(model, (ids, labels), **step).memory.peak // 4
    plan = tt.fit(model, (ids, labels), budget=budget, **step)
    print(plan)

    run = plan.verify(model, (ids, labels))
    print(f"\nBudget         {budget:>12,} bytes")
    print(f"Promised peak  {plan.after.memory.peak:>12,} bytes")
    print(f"Measured peak  {run.peak:>12,} bytes")
    print(f"Gradients differ from the original's by at most {run.gradient_error:.1e}")


if __name__ == "__main__":
    main()
