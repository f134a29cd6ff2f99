import pytest

from tests.plan.support import Plan


@pytest.fixture
def plan():
    return Plan()
