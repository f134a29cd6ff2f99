import pytest

import aiocl
from tests.support import two_devices


@pytest.fixture(scope="module")
def one():
    """A blocking runtime on the first device. The tests of a file share its programs."""
    with aiocl.Runtime(two_devices()[:1]) as runtime:
        yield runtime
