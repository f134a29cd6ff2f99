import pytest

import aiocl
from tests.support import pretend_times, two_devices


@pytest.fixture
def anyio_backend():
    """Placing knows no loop. The random programs cover the others."""
    return "asyncio"


@pytest.fixture
async def twins(request, gates):
    """A runtime on two equal devices, whatever the machine has."""
    limits = request.node.get_closest_marker("limits")
    async with aiocl.Runtime([two_devices()[-1]] * 2, **(limits.kwargs if limits else {})) as rt:
        yield rt
        gates.open()


@pytest.fixture
def seconds(twins, monkeypatch):
    """What a work-item seems to take on each of the twins. A test may change it."""
    each = [1e-3, 1e-3]
    pretend_times(monkeypatch, twins, each)
    return each
