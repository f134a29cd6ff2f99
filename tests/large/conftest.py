import pytest


@pytest.fixture
def anyio_backend():
    """What these tests check does not depend on the loop."""
    return "asyncio"
