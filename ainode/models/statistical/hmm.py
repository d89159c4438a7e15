"""Label each point with its state in a hidden Markov model, through hmmlearn. State 0 has the lowest mean."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
from hmmlearn.hmm import GMMHMM, GaussianHMM

from ainode.errors import LimitExceeded
from ainode.models.scaling import Scale
from ainode.models.statistical.model import Options, require_points, seed_of
from ainode.models.statistical.options import GAUSSIAN_HMM, GMM_HMM
from ainode.series import Floats

# It logs a warning for any fit that is short or stops improving, which is no news to the node's operator.
logging.getLogger("hmmlearn").setLevel(logging.ERROR)

MAX_DENSITIES = 5_000_000
"""Points times states times mixture components: a fit holds several arrays of this size."""


class _Gaussian(GaussianHMM):  # type: ignore[misc]
    def _do_mstep(self, stats: Any) -> None:
        super()._do_mstep(stats)
        _keep_proper(self, "_covars_")


class _Mixture(GMMHMM):  # type: ignore[misc]
    def _do_mstep(self, stats: Any) -> None:
        super()._do_mstep(stats)
        _keep_proper(self, "covars_")
        self.weights_: Floats = _as_distributions(self.weights_)


def _keep_proper(model: Any, variances: str) -> None:
    """A state that holds one repeated value, or only the last point, would otherwise end the fit with NaN."""
    setattr(model, variances, np.fmax(np.nan_to_num(getattr(model, variances), posinf=1.0), model.min_covar))
    model.means_ = np.nan_to_num(model.means_)
    model.startprob_ = _as_distributions(model.startprob_)
    model.transmat_ = _as_distributions(model.transmat_)


def _as_distributions(rows: Floats) -> Floats:
    return np.where(rows.sum(axis=-1, keepdims=True) > 0.5, rows, 1 / rows.shape[-1])


def gaussian_states(values: Floats, options: Options) -> Floats:
    model = _Gaussian(**{option.name: options[option.name] for option in GAUSSIAN_HMM})
    n = model.n_components
    variances = {"spherical": (n,), "diag": (n, 1), "full": (n, 1, 1), "tied": (1, 1)}[model.covariance_type]
    labels = _fit(model, values, (n,), variances, options)
    return _renumber(labels, model.means_[:, 0])


def mixture_states(values: Floats, options: Options) -> Floats:
    model = _Mixture(**{option.name: options[option.name] for option in GMM_HMM})
    n, m = model.n_components, model.n_mix
    variances = {"spherical": (n, m), "diag": (n, m, 1), "full": (n, m, 1, 1), "tied": (n, 1, 1)}[model.covariance_type]
    if "w" not in model.init_params:
        model.weights_ = np.full((n, m), 1 / m)
    labels = _fit(model, values, (n, m), variances, options)
    return _renumber(labels, (model.weights_ * model.means_[..., 0]).sum(axis=1))


def _fit(model: Any, values: Floats, means: tuple[int, ...], variances: tuple[int, ...], options: Options) -> Any:
    n, num_means = model.n_components, int(np.prod(means))
    require_points(values, num_means, "A hidden Markov model with these options")
    if len(values) * num_means > MAX_DENSITIES:
        raise LimitExceeded(f"Points times n_components times n_mix may be at most {MAX_DENSITIES}.", "n_components")
    points = Scale.of(values).apply(values)[:, None]
    # What init_params leaves out starts from neutral values, as there is no way to pass one's own.
    neutral = {
        "s": ("startprob_", np.full(n, 1 / n)),
        "t": ("transmat_", np.full((n, n), 1 / n)),
        "m": ("means_", np.quantile(points, (np.arange(num_means) + 0.5) / num_means).reshape(*means, 1)),
        "c": ("covars_", np.ones(variances)),
    }
    for letter, (name, start) in neutral.items():
        if letter not in model.init_params:
            setattr(model, name, start)
    if model.random_state is None:
        model.random_state = seed_of(options)
    # hmmlearn places the mixtures of a very small state with numpy's global generator.
    outside = np.random.get_state()
    np.random.seed(model.random_state)
    try:
        return model.fit(points).predict(points)
    finally:
        np.random.set_state(outside)


def _renumber(labels: Any, means: Floats) -> Floats:
    """Number the states that occur from 0, by rising mean."""
    used = np.unique(labels)
    ranks = np.zeros(len(means))
    ranks[used[np.argsort(means[used])]] = np.arange(len(used))
    return np.asarray(ranks[labels])
