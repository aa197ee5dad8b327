"""Angles, which PyMC wraps to within half a turn of 0 as arctan2(sin θ, cos θ)."""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import ancestors, is_elementwise


def wrapped_angles(graph: Graph, logps: Sequence[Variable]) -> dict[Variable, Variable]:
    """Return each wrapped angle, with the value variable behind it."""
    found = {}
    for var in ancestors(logps):
        if is_elementwise(var.owner, ps.ArcTan2):
            sine, cosine = (x.owner for x in var.owner.inputs)
            is_pair = is_elementwise(sine, ps.Sin) and is_elementwise(cosine, ps.Cos)
            if is_pair and sine.inputs == cosine.inputs and sine.inputs[0] in graph.point:
                found[var] = sine.inputs[0]
    return found


def unwrapped(graph: Graph, logp: Variable, angles: dict[Variable, Variable]) -> Variable:
    """Return ``logp`` without the wraps that it does not notice. A proxy could not cross them."""
    few, rng = graph.in_memory(), np.random.default_rng(0)
    for wrapped, angle in angles.items():
        if wrapped in ancestors([logp]):
            plain, point = graph_replace(logp, {wrapped: angle}), few.random_point(0.1, rng)
            turned = point | {
                angle: point[angle] + 2 * np.pi * rng.choice([-1, 1], point[angle].shape)
            }
            here, there = few.value(logp, point), few.value(plain, turned)
            logp = plain if np.allclose(here, there, 1e-5, 1e-5) else logp
    return logp
