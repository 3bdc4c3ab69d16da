"""Samplers, stopping criteria and the search loop that runs them."""

from collections.abc import Callable

from icnjax.samplers.base import Kernel, Sampler, StepInfo, is_exact
from icnjax.samplers.gradient_ascent import adam, from_optax, langevin, polyak, sgd, sghmc, ula
from icnjax.samplers.loop import SearchResult, search, trace
from icnjax.samplers.mcmc import from_blackjax, hmc, mala
from icnjax.samplers.stopping import above, never

SAMPLERS: dict[str, Callable[..., Sampler]] = {
    "sgd": sgd,
    "adam": adam,
    "langevin": langevin,
    "ula": ula,
    "sghmc": sghmc,
    "mala": mala,
    "hmc": hmc,
}
"""The factory of each sampler that `icn.sampler` can name."""

__all__ = [
    "SAMPLERS",
    "Kernel",
    "Sampler",
    "SearchResult",
    "StepInfo",
    "above",
    "adam",
    "from_blackjax",
    "from_optax",
    "hmc",
    "is_exact",
    "langevin",
    "mala",
    "never",
    "polyak",
    "search",
    "sgd",
    "sghmc",
    "trace",
    "ula",
]
