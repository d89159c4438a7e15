import pytest
from threadpoolctl import threadpool_limits

from tests.support.statistical import model


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As in a worker. On matrices this small, more threads only spin."""
    model("gaussian_hmm")  # Only the libraries that are loaded can be limited.
    with threadpool_limits(1):
        yield
