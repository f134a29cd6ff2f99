"""What a recording needs and leaves, against a model that follows each byte."""

import random

import pytest

from aiocl._core.coherence import Coherence
from aiocl._core.node import READ, READ_WRITE, WRITE
from aiocl._features.replay.usage import Usage
from tests.plan.support import Place
from tests.support import counting_steps

PLACES = Place("a"), Place("b"), Place("c")


def bytes_of(uses):
    found = [((storage, at), mode) for storage, lo, hi, mode in uses for at in range(lo, hi)]
    assert len(found) == len(dict(found)), "two uses overlap"
    return dict(found)


@pytest.mark.parametrize("seed", range(40))
def test_each_byte_is_needed_by_its_early_readers_and_left_with_its_last_writer(seed):
    rng, buffers = random.Random(seed), [Coherence(24, {}), Coherence(24, {})]
    calls = []
    for _ in range(2 + seed // 2):
        lo, mode = rng.randrange(24), rng.choice([READ, READ, WRITE, READ_WRITE])
        use = rng.choice(buffers), lo, min(lo + rng.choice([1, 3, 12]), 24), mode
        calls.append((rng.choice(PLACES), [use]))
    series = rng.choices(calls, k=2 * len(calls))
    needed, writers, modes = {place: {} for place in PLACES}, {}, {}
    for place, uses in series:
        for byte, mode in bytes_of(uses).items():
            if mode & READ and byte not in writers:
                needed[place][byte] = modes[byte] = READ
            if mode & WRITE:
                writers[byte], modes[byte] = place, modes.get(byte, 0) | WRITE

    usage = Usage(series)
    assert bytes_of(usage.uses) == modes
    for place in PLACES:
        assert bytes_of(usage.inputs.get(place, ())) == needed[place]
        left = {byte: WRITE for byte, writer in writers.items() if writer is place}
        assert bytes_of(usage.outputs.get(place, ())) == left


@pytest.mark.parametrize("wide_mode", [READ, READ_WRITE])
def test_wide_uses_over_many_written_rows_cost_in_proportion(wide_mode):
    def steps_for(count):
        x = Coherence(2 * count, {})
        series = [(PLACES[i % 2], [(x, 2 * i, 2 * i + 1, WRITE)]) for i in range(count)]
        series += [(PLACES[i % 3], [(x, i, 2 * count, wide_mode)]) for i in range(count)]
        with counting_steps() as steps:
            Usage(series)
        return steps[0]

    assert steps_for(1000) < 12 * steps_for(100)
