import torchtailor
from torchtailor.cli.options import Depth, Output, StepOptions
from torchtailor.report.sections import profile_view


def estimate(options: StepOptions, output: Output, depth: Depth = None) -> None:
    """Predict what a step costs, without running or allocating it."""
    with options.step() as step:
        profile = step.label(step.run(torchtailor.estimate))
    output.emit(profile, profile_view(profile, depth))
