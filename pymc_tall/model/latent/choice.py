"""Choose the variables to integrate out."""

from collections.abc import Collection, Mapping

from pytensor.graph.basic import Variable

from pymc_tall._errors import NotTallError
from pymc_tall.model.checks.refusals import FEWEST_ROWS, is_imputed
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.latent.blocks import is_real
from pymc_tall.model.latent.latents import Latents
from pymc_tall.model.rules.summands import longest_axis, summands

# Beside many other effects the model takes full passes anyway, and those are quicker on plain rows.
_FEW_PARAMETERS, _BLOCKS_FOR_EACH = 64, 100


def chosen(
    graph: Graph,
    priors: Mapping[Variable, Variable],
    named: Mapping[str, Variable],
    offered: Collection[Variable],
    must: bool,
) -> tuple[Latents | None, dict[Variable, str]]:
    """Integrate out what can be and gains by it; or all that is ``offered``, if it ``must`` be.

    Also return why each other variable that was tried cannot be.
    """

    def attempt(variables: list[Variable]) -> Latents:
        own = graph.apart(variables)
        if not any(map(is_real, own.point)):
            raise NotTallError("no continuous parameter would be left")
        if all(map(is_real, variables)) and not must:
            _check_gain(own, max((longest_axis(own, x) for x in named.values()), default=0))
        if not all(own.by_latent(priors[var]) or is_imputed(var) for var in variables):
            raise NotTallError("its prior is flat")
        arrays = {logp: var.name for var, logp in priors.items()}
        for name, logp in named.items():  # as copies, since one array may be added twice
            arrays |= {array.copy(): name for array in summands(own, logp)}
        found = Latents(own, arrays, priors)
        if not (found.states or must):
            _check_gain(own, found.blocks.n)
        return found

    if must:
        return attempt(list(offered)) if offered else None, {}
    sizes = {var: graph.size(var) for var in offered}
    hopeful = [var for var in offered if sizes[var] >= (2 if is_imputed(var) else FEWEST_ROWS)]
    best: Latents | None = None
    obstacles: dict[Variable, str] = {}
    # All at once is the usual case. Otherwise they join one by one, the largest first.
    singly = [[var] for var in sorted(hopeful, key=lambda var: -sizes[var])]
    for new in [hopeful] * (len(hopeful) > 1) + singly:
        known = list(best.graph.latent) if best else []
        if len(known) == len(hopeful):
            break
        try:
            best = attempt(known + new)
        except Exception as error:  # a model that ran without this must not fail by it
            obstacles |= dict.fromkeys(new, str(error))
    return best, obstacles


def _check_gain(graph: Graph, blocks: int) -> None:
    if graph.n_parameters > max(_FEW_PARAMETERS, blocks / _BLOCKS_FOR_EACH):
        raise NotTallError(f"{graph.n_parameters:,} other parameters would be left")
