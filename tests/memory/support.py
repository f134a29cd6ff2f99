import pytest

N = 1 << 14
SIZE = 4 * N  # Of an int32 buffer of N elements.

may_spill = pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")


def room_for(buffers, **more):
    return pytest.mark.limits(memory_limit=int(buffers * SIZE), **more)


def first(rt):
    return rt.stats().devices[0]
