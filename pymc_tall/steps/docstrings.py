"""The parts of docstrings that several steps share."""

import re
from textwrap import indent
from typing import TypeVar

T = TypeVar("T", bound=type)

PARTS = {
    "vars": """\
vars : list of variables, optional
    What the step samples: by default, all the continuous variables, and the discrete ones that it
    can sum out row by row. PyMC gives the others their own steps. The Metropolis methods also
    update discrete variables that are named here; the gradient methods and `PseudoMarginalMH` need
    all the free variables.""",
    "way": """\
way : {"auto", "proxy", "cells", "full", "groups", "nuts"}, default "auto"
    What stands for the rows: a Taylor proxy; interpolation in the data; nothing, so that each
    gradient is a full pass; or a proxy for all but the rows of small groups. "nuts" is plain NUTS
    on all rows. "auto" takes the cheapest, and plain NUTS if all others fail. A way that is asked
    for and cannot serve the model raises `NotTallError`.""",
    "metropolis": """\
proposal : {"hmc", "random_walk", "langevin"}, default "hmc"
    NUTS on the proxy posterior, a Gaussian walk, or one step of SGLD. With no proxy, or with a
    ``proposal_scale``, "hmc" gives way to the walk. On a posterior that is near a normal, it makes
    mostly autoregressive moves or split HMC's, unless you pass ``target_accept``.
proxy : {"taylor", None}
    Whether a Taylor expansion stands in for most of the rows' sum. None gives the method as
    first published.
proposal_scale : float, optional
    A fixed sd for an isotropic walk, or for the Langevin noise, on the unconstrained scale. By
    default the proposal is shaped like the posterior, and its size is tuned.
target_accept : float, default 0.85
    As for NUTS, and for the "hmc" proposal only. Nearer 1, steps are smaller and diverge less.""",
    "diffusion": """\
step_size : float or callable, optional
    A fixed size, or a schedule such as `PolynomialDecay`: a function from the step's number,
    counted from 0, to its size. By default it is tuned for a variance bias under 2%. It is in
    whitened coordinates, where the posterior's precision is about 1.
batch_size : int, optional
    The rows that a step draws. By default it is chosen from the gradient's noise.
precondition : bool, default True
    With False, nothing is whitened, and ``step_size`` is on the model's unconstrained scale.""",
    "control_variate": """\
control_variate : bool, default True
    Whether the rows estimate only the gradient of their remainders. With False they estimate the
    whole gradient, and an independent draw costs passes over the data.""",
    "shared": """\
model : pymc.Model or bambi.Model, optional
    By default, the model of the enclosing ``with`` block.
rng : int or numpy.random.Generator, optional
    Used only if you call ``step`` yourself. ``pm.sample`` gives each chain its own.
data : dataframe or dict, optional
    Rows that are not in memory, by the names of ``pm.Data`` variables that hold a few stand-in
    rows. A dict may hold Dask arrays, columns of one dataframe, Zarr arrays or memmaps.
steps_per_draw : int, optional
    The steps between recorded draws. By default it is tuned so that 4 chains of 1,000 draws
    pass ArviZ's checks. 1 records the raw chain.
temperature : float, default 1.0
    Divides the log-likelihood: every observed variable and every Potential.
disperse : bool, default True
    Give each chain a start of its own in the posterior, but for any ``initvals``. With
    False, chains start at PyMC's initial point.""",
    "errors": """\
Raises
------
NotTallError
    If the model is not a base plus a sum over rows.
BadDataError
    If a row holds a NaN, a value outside the support or an index beyond the groups.

Warns
-----
TallWarning
    If a draw will cost much of a pass, the proxy fits badly, or the run has failed.""",
}


def with_shared_docs(cls: T) -> T:
    """Replace each line such as ``%(shared)s`` in the docstring of a step class."""
    cls.__doc__ = re.sub(
        r"( *)%\((\w+)\)s", lambda match: indent(PARTS[match[2]], match[1]), cls.__doc__ or ""
    )
    return cls
