"""A profile or a plan as one page that works offline."""

import html
from typing import Any

from rich.console import RenderableType

from torchtailor.records.budget import Terms
from torchtailor.records.plan import PlanRecord
from torchtailor.records.profile import ProfileRecord
from torchtailor.report.page.content import headline, icicle, memory_chart, module_rows, peak_rows
from torchtailor.report.sections import describe_step
from torchtailor.report.terminal import printable, to_text
from torchtailor.report.verdict import verdict

_EXPLANATION_WIDTH = 110


def profile_page(profile: ProfileRecord, budget: int | None = None) -> str:
    judged = verdict(profile)
    return _render({"": profile}, budget, explanation=to_text(judged, _EXPLANATION_WIDTH) if judged else "")


def plan_page(plan: PlanRecord, view: RenderableType, figure: str = "") -> str:
    """`figure` is markup whose text is already escaped."""
    budget = next((field.budget for field in vars(plan).values() if isinstance(field, Terms)), None)
    profiles = {"Before": plan.before, "After": plan.after}
    return _render(profiles, budget, explanation=to_text(view, _EXPLANATION_WIDTH), figure=figure)


def notebook_cell(text: str) -> str:
    """Not the page, whose charting library would add megabytes to the notebook for every output."""
    return f'<pre style="line-height: 1.3">{html.escape(text)}</pre>'


def _render(profiles: dict[str, ProfileRecord], budget: int | None, **extras: Any) -> str:
    # Imported here, so that printing a profile and `--help` do not wait for them.
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from plotly.offline import get_plotlyjs

    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str and "\n" not in value else value,
    )
    *_, last = profiles.values()
    return environment.get_template("page.html").render(
        {"figure": "", **extras},
        step=last.step,
        description=describe_step(last.step),
        profile=last,
        is_plan=len(profiles) > 1,
        headline=headline(list(profiles.values())),
        peaks={label: peak_rows(profile) for label, profile in profiles.items()},
        modules=module_rows(last),
        charts={"memory": memory_chart(profiles, budget), "icicle": icicle(last)},
        plotly=get_plotlyjs(),
    )
