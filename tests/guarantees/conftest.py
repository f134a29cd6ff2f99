import pytest

from tests.support import imitate_gpu


@pytest.fixture(params=["native", "like_a_gpu"])
def either_driver(request, monkeypatch):
    """Run once on the devices as they are, and once driven as a discrete GPU is."""
    if request.param == "like_a_gpu":
        imitate_gpu(monkeypatch)
