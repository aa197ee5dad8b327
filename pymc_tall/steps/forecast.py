"""Say, before sampling, what set-up found and whether it will pay."""

from collections.abc import Iterator

from pymc_tall.chains.mode_jumps import Modes
from pymc_tall.chains.trial import Trial
from pymc_tall.fit.discontinuities import has_wall
from pymc_tall.fit.job import Job
from pymc_tall.fit.result import Setup
from pymc_tall.fit.search.modes import Search

SEPARATED = (
    "The rows show separation: many become certain as some coefficients grow without end. Only the "
    "prior bounds those, and the rows concerned are direct, so draws may be slow. Look for a "
    "predictor that gives the outcome away, or choose the prior with care."
)


def counted(number: int, noun: str) -> str:
    """Return, say, "1 row" or "2,000 rows"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe(job: Job, setup: Setup) -> list[tuple[str, str]]:
    """Return the lines of the plan that all methods share."""
    split, proxy = setup.model, setup.proxy
    lines = [
        ("term", f"{t.name}: {counted(t.rows.n, t.unit)}, {counted(k, 'predictor')} a {t.unit}")
        for t in split.terms
        for k in [t.design.n_predictors]
    ]
    if split.integrated:
        each = (f"{name} ({counted(n, 'value')})" for name, n in split.integrated.sizes.items())
        lines.append(("latent", f"{', '.join(each)}: integrated out, and drawn only if stored"))
    small = "".join(f", {name}" for name in split.in_base)
    merged = f", merged into {proxy.n_merged:,}" * bool(proxy.n_merged < proxy.n_direct)
    kind, bounded = proxy.kind.name, proxy.weighted is not None or proxy.cells
    why, failed = setup.way.reason(job), [f"{name} {how}" for name, how in job.setbacks.items()]
    if proxy.cells:
        cells = counted(sum(len(cells.sizes) for cells in proxy.cells), "cell")
        kind += f", on {cells} with {proxy.n_merged - proxy.n_direct:,} nodes"
    return [
        *lines,
        ("base", f"priors of {counted(len(split.parameters.initial), 'parameter')}{small}"),
        ("way", f"{setup.way.summary}{f': {why}' if why else ''}"),
        *[("gave up", "; ".join(failed))] * bool(failed),
        ("proxy", f"{kind}; {counted(split.base.n_coefficients, 'coefficient')}"),
        ("direct rows", f"{proxy.n_direct:,}{merged}" if proxy.n_direct else "none"),
        ("bounds", "by interval arithmetic" if bounded else "none"),
    ]


def describe_modes(count: int, modes: Modes | None) -> list[tuple[str, str]]:
    """Return the plan's line on the modes, if there are several."""
    if modes is None:
        return [("modes", f"{count}; chains start in each in turn")] * (count > 1)
    shares = ", ".join(f"{share:.1%}" for share in modes.masses)
    return [("modes", f"{count}, with about {shares} of the mass; chains jump between them")]


def about_modes(search: Search, count: int, modes: Modes | None) -> Iterator[str]:
    """Yield a warning for whatever the jumps between modes do not make good."""
    if search.is_unfinished:
        yield (
            "The search for modes was still finding new ones when its budget ended, so the heaviest "
            "may be missing. Each chain stays in one of those that were found, and R-hat shows "
            "whether they differ. Constrain the model to fewer modes, or give initval= near the "
            "one that you mean."
        )
    elif search.has_more or (count > 1 and modes is None):
        yield (
            f"The posterior has {'over ' * search.has_more}{count} modes of comparable mass, and the "
            "chains cannot weigh them all: they jump between at most 8, and not beside discrete "
            "variables or other steps. The shares of the draws are not the modes' masses. Constrain "
            "the model to fewer modes."
        )
    if search.job.has_spike:
        yield (
            "The density has no upper limit where a scale goes to 0, as when a mixture's component "
            "collapses onto tied values. The chains keep to the regular modes, as NUTS would. To rule "
            "the collapse out, keep that scale above the rounding of the data."
        )
    if search.relabelled:
        yield (
            "The posterior has modes that only swap labels, as a mixture's do. The chains keep to one "
            "labelling, which changes no prediction. To choose it, order the components."
        )


def little_gain(trial: Trial) -> str | None:
    """Return why a model will gain little, and what to use; or None if it will gain."""
    setup = trial.recipe.setup
    proxy, pilot, n = setup.proxy, setup.pilot, setup.proxy.n_rows
    if not n:
        return (
            "The model has too few rows to subsample, so every step uses the full data. The "
            "posterior is right, but plain NUTS, pm.sample(), does the same with less set-up."
        )
    passes = trial.rows_per_draw / n
    if passes < 0.5 or not setup.way.subsamples:
        return None
    if unbounded := [op for term in proxy.terms for op in term.formula.unbounded_ops]:
        cause = f"there is no interval rule for {', '.join(unbounded)}, so the rows have no bounds"
    elif pilot.effort.is_discontinuous and has_wall(setup.density(), pilot.thetas):
        cause = "the posterior lies against an edge of the support, where no proxy fits the rows"
    elif pilot.effort.is_discontinuous:
        cause = "the log-density jumps as the parameters change, and gradients do not see a jump"
    elif proxy.n_merged * pilot.n_steps > 0.1 * n:  # a real part of that cost
        cause = f"the proxy fits {proxy.n_direct:,} of the {n:,} rows too poorly to stand for them"
    elif not proxy.kind.expands:
        cause = "without a proxy, a subsample can seldom decide"
    else:
        cause = f"{n:,} rows are too few for this method, with these settings, to pay on this model"
    advice = "NUTS makes more, but is simpler" if passes < 5 else "NUTS may well be faster"
    return (
        f"A draw will cost about {passes:.1f} full passes over the data: {cause}. The step's "
        f"guarantee is not affected. {advice}."
    )
