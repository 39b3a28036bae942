"""A profile or a plan as one page that works offline."""

import html

from rich.console import RenderableType

from torchtailor.records.budget import Terms
from torchtailor.records.plan import PlanRecord
from torchtailor.records.profile import ProfileRecord
from torchtailor.report.page.content import headline, icicle, memory_chart, module_rows, peak_rows
from torchtailor.report.sections import describe_step
from torchtailor.report.terminal import printable, to_text
from torchtailor.report.verdict import against_budget, on_device

_EXPLANATION_WIDTH = 110


def profile_page(profile: ProfileRecord, budget: int | None = None) -> str:
    return _render({"": profile}, budget)


def plan_page(plan: PlanRecord, view: RenderableType, figure: str = "") -> str:
    """`figure` is markup whose text is already escaped."""
    budget = next((field.budget for field in vars(plan).values() if isinstance(field, Terms)), None)
    profiles = {"Before": plan.before, "After": plan.after}
    return _render(profiles, budget, to_text(view, _EXPLANATION_WIDTH), figure)


def notebook_cell(text: str) -> str:
    """Not the page, whose charting library would add megabytes to the notebook for every output."""
    return f'<pre style="line-height: 1.3">{html.escape(text)}</pre>'


def _render(
    profiles: dict[str, ProfileRecord], budget: int | None, explanation: str = "", figure: str = ""
) -> str:
    # Imported here, so that printing a profile and `--help` do not wait for them.
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from plotly.offline import get_plotlyjs

    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    steps = list(profiles.values())
    first, last = steps[0], steps[-1]
    if budget is not None:
        verdicts = [on_device(last), against_budget(last, budget)]
    else:  # A plan without a budget is a split, which puts only its parts on the device.
        verdicts = [on_device(last)] if len(steps) == 1 else []
    return environment.get_template("page.html").render(
        explanation=explanation.splitlines(),
        figure=figure,
        verdicts=list(filter(None, verdicts)),
        step=first.step,
        description=describe_step(first.step),
        profile=last,
        is_plan=len(profiles) > 1,
        headline=headline(steps),
        peaks={label: peak_rows(profile) for label, profile in profiles.items()},
        modules=module_rows(last),
        charts={"memory": memory_chart(profiles, budget), "icicle": icicle(last)},
        plotly=get_plotlyjs(),
    )
