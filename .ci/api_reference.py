"""Print docs/api.md from the docstrings: python .ci/api_reference.py > docs/api.md"""

import inspect
import re
from textwrap import dedent

import pymc_tall as tall
from pymc_tall.diagnostics.audit import Audit
from pymc_tall.diagnostics.predictive_check import PredictiveCheck
from pymc_tall.steps.base import TallStep
from pymc_tall.steps.docstrings import PARTS
from pymc_tall.steps.plan import Plan

SHARED = {
    "Every step": ["vars", "shared", "errors"],
    "Metropolis steps": ["metropolis"],
    "ConfidenceMH and ExactMH": ["way"],
    "Gradient steps": ["control_variate"],
    "SGLD and SGHMC": ["diffusion"],
}


def markdown(numpydoc: str) -> str:
    """Turn headings into bold lines, and entries into list items. Examples are left out."""
    text = re.sub(r"\nExamples\n-+\n.*", "", numpydoc, flags=re.S).replace("``", "`")
    text = re.sub(r"^(\w+)\n-+\n", r"**\1**\n\n", text, flags=re.M)
    text = re.sub(r"^(\S.*)\n(?=    \S)", r"- `\1`  \n", text, flags=re.M)
    return re.sub(r"\n{3,}", "\n\n", text).replace("  \n", ":\n").strip()


def member(thing: object) -> str:
    """Return the section for a method or a property of `Decision`."""
    function = getattr(thing, "fget", None) or getattr(thing, "func", thing)
    call = "()" * (function is thing)
    return f"#### Decision.{function.__name__}{call}\n\n{markdown(inspect.getdoc(function))}"


def entry(thing: type) -> str:
    """Return the section for a class or a function."""
    text, call = inspect.getdoc(thing), ""
    if isinstance(thing, type) and issubclass(thing, TallStep):
        used = [t for t, names in SHARED.items() if PARTS[names[0]] in text]
        for part in PARTS.values():
            text = text.replace(part + "\n", "")
        text = re.sub(r"Parameters\n-+\n\n", "", text)
        links = (f"[{title}](#{title.lower().replace(' ', '-')})" for title in used)
        call = f"It also takes the arguments under {', '.join(links)}."
    elif thing is tall.Decision:
        members = (m for name, m in vars(thing).items() if not name.startswith("_"))
        return "\n\n".join([f"### Decision\n\n{markdown(text)}", *map(member, members)])
    elif inspect.isfunction(thing):
        parameters = inspect.signature(thing).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        call = f"`{thing.__name__}{bare}`"
    summary, _, rest = markdown(text).partition("\n\n")
    return "\n\n".join(filter(None, [f"### {thing.__qualname__}", summary, call, rest]))


public = [getattr(tall, name) for name in sorted(tall.__all__, key=str.lower)]
classes = [thing for thing in public if isinstance(thing, type)]
steps = [thing for thing in classes if issubclass(thing, TallStep)]
sections = {
    "Steps": steps,
    "Functions": [thing for thing in public if thing not in classes],
    "Other classes": [
        *(c for c in classes if c not in steps),
        tall.PolynomialDecay.between,
        Plan,
        Audit,
        PredictiveCheck,
    ],
}
print("# API reference\n\nGenerated from the docstrings by `.ci/api_reference.py`. Arguments after")
print("a step's first are keywords.\n\n## Arguments that steps share")
for title, names in SHARED.items():
    print(
        f"\n### {title}\n\n"
        + "\n".join(
            markdown("\n" + dedent(PARTS[n])).replace("**Raises", "\n**Raises") for n in names
        )
    )
for title, things in sections.items():
    print(f"\n## {title}\n\n" + "\n\n".join(map(entry, things)))
