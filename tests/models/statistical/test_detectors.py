import numpy as np
import pytest
from hmmlearn import _hmmc
from hmmlearn.base import BaseHMM
from sklearn.neighbors import NearestNeighbors

from ainode.errors import LimitExceeded
from tests.support.statistical import REGIMES, forecast

STATES = np.repeat([1, 0, 1, 2], 30)
SPIKED = np.random.default_rng(0).uniform(size=200) + 9.0 * np.isin(np.arange(200), [17, 18, 150])


@pytest.mark.parametrize("model_id", ["gaussian_hmm", "gmm_hmm"])
class TestHiddenMarkovModels:
    @pytest.mark.parametrize("covariance_type", ["diag", "spherical", "full", "tied"])
    @pytest.mark.parametrize("init_params", ["stmc", "none"])
    def test_regimes_are_numbered_by_their_mean(self, model_id, covariance_type, init_params):
        options = {"n_components": 3, "covariance_type": covariance_type, "init_params": init_params, "n_iter": 50}
        np.testing.assert_array_equal(forecast(model_id, REGIMES + 1e9, 120, **options), STATES)

    @pytest.mark.parametrize("values", [[0] * 10 + [1] * 10, [0] * 19 + [1]])
    @pytest.mark.parametrize("n_components", [2, 4])
    def test_states_without_any_noise_are_found(self, model_id, values, n_components):
        labels = forecast(model_id, values, 20, n_components=n_components)
        assert labels[np.equal(values, 0)].max() < labels[np.equal(values, 1)].min()

    def test_the_seed_decides_the_random_start(self, model_id):
        noise = np.random.default_rng(0).normal(size=60)

        def labels(**seed):
            return forecast(model_id, noise, 60, n_components=4, n_iter=1, **seed).tolist()

        assert labels() == labels()
        assert labels(seed=1) == labels(random_state=1) != labels(seed=2)

    def test_a_strong_prior_evens_out_the_starting_state(self, model_id, monkeypatch):
        starts, predict = [], BaseHMM.predict
        monkeypatch.setattr(BaseHMM, "predict", lambda self, x: starts.append(self.startprob_) or predict(self, x))
        for prior in (1, 1000):
            forecast(model_id, REGIMES, n_components=2, startprob_prior=prior)
        assert [start.max() for start in starts] == pytest.approx([1, 0.5], abs=0.01)

    def test_the_implementation_is_the_one_asked_for(self, model_id, monkeypatch):
        monkeypatch.delattr(_hmmc, "forward_log")
        np.testing.assert_array_equal(
            forecast(model_id, REGIMES, 120, n_components=3, implementation="scaling", init_params="none"), STATES
        )


def test_a_mixture_that_would_exhaust_memory_is_refused():
    with pytest.raises(LimitExceeded, match="n_mix"):
        forecast("gmm_hmm", np.arange(50_000.0), n_components=32, n_mix=16)


@pytest.mark.parametrize("algorithm", ["brute", "ball_tree", "kd_tree"])
def test_stray_finds_a_small_cluster_of_outliers_by_each_search(algorithm, monkeypatch):
    used, fit = [], NearestNeighbors.fit
    monkeypatch.setattr(NearestNeighbors, "fit", lambda self, x: used.append(self.algorithm) or fit(self, x))
    labels = forecast("stray", SPIKED + 1e9, 200, knn_algorithm=algorithm)
    assert np.flatnonzero(labels).tolist() == [17, 18, 150]
    assert used == [algorithm]
