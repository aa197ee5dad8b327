"""Checks of the arguments that users pass, made before any work starts."""

import difflib
import inspect
import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import pymc as pm
from pymc.util import get_value_vars_from_user_vars


def number(name: str, value: Any, below: float = math.inf, zero: bool = False) -> float:
    """Return ``value`` if it is a number above 0, or 0 where ``zero`` allows, and below ``below``."""
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_real and (value > 0 or (zero and value == 0)) and value < below):
        limit = f" and below {below:g}" if below < math.inf else ""
        lowest = "of at least 0" if zero else "above 0"
        raise ValueError(f"{name} must be a number {lowest}{limit}, not {value!r}.")
    return float(value)


def count(name: str, value: Any, least: int = 1) -> int:
    """Return ``value`` if it is a whole number of at least ``least``."""
    if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def choice(name: str, value: Any, options: Sequence) -> Any:
    """Return ``value`` if it is among ``options``."""
    if not isinstance(value, (str, bool, type(None))) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; not {value!r}.")
    return value


def variables(given: Any, model: pm.Model) -> list:
    """Return the value variables that ``vars`` names: by default, all the continuous ones."""
    named = (
        model.continuous_value_vars
        if given is None
        else get_value_vars_from_user_vars(given, model)
    )
    if model.free_RVs and not named:
        raise ValueError(
            "The step has no variable to sample: vars is empty, or it is left out and the model has "
            "only discrete variables. Name them in vars."
        )
    return [var for var in model.value_vars if var in named]


def keywords(cls: type, positional: tuple, given: Collection[str]) -> None:
    """Refuse arguments that no ``__init__`` of a step takes. Python would name a private class."""
    inits = (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base))
    specs = list(map(inspect.getfullargspec, inits))
    if len(positional) >= len(specs[0].args) and not specs[0].varargs:
        raise TypeError(f"{cls.__name__} takes only vars by position. Name its other arguments.")
    known = sorted({name for spec in specs for name in spec.args[1:] + spec.kwonlyargs})
    for name in set(given) - set(known):
        close = difflib.get_close_matches(name, known, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
        raise TypeError(f"{cls.__name__} has no argument {name!r}. {hint}")
