"""Optimisers for variational circuits, and their lookup by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ketlearn.validation import check_choice
from ketlearn.variational.optimizers.adam import Adam
from ketlearn.variational.optimizers.adaptive_shots import GCANS, ICANS, PUBLISHED_BIAS, SGDDS
from ketlearn.variational.optimizers.base import Optimizer
from ketlearn.variational.optimizers.natural_gradient import NaturalGradient
from ketlearn.variational.optimizers.scipy_optimizer import METHODS, ScipyOptimizer
from ketlearn.variational.optimizers.spsa import SPSA

_OPTIMIZER_FACTORIES: dict[str, Callable[[], Optimizer | ScipyOptimizer]] = {
    "adam": Adam,
    "gcans": GCANS,
    "gcans-published": partial(GCANS, bias=PUBLISHED_BIAS, sampling="terms", averaging=False),
    "icans": ICANS,
    "sgd-ds": SGDDS,
    "spsa": SPSA,
    "natural": NaturalGradient,
    **{method: partial(ScipyOptimizer, method) for method in METHODS},
}


def as_optimizer(optimizer: Any) -> Optimizer | ScipyOptimizer:
    """Return `optimizer` if it is an optimiser object, or else a new optimiser of that name, in any letter case."""
    if isinstance(optimizer, Optimizer | ScipyOptimizer):
        return optimizer
    name = optimizer.lower() if isinstance(optimizer, str) else optimizer
    check_choice("optimizer (if not an object such as GCANS())", name, _OPTIMIZER_FACTORIES)
    return _OPTIMIZER_FACTORIES[name]()
