"""The rules at the top of `_core/coherence.py` and `_core/loans.py`."""

import itertools
import random

import numpy as np
import pytest

from aiocl._core.coherence import Coherence
from aiocl._core.node import READ, READ_WRITE, RETIRED, WRITE
from tests.plan.support import Place

A, B = Place("a"), Place("b")


def spans(x):
    return [(segment.lo, segment.hi) for segment in x.segments]


def test_readers_share_the_writer_and_the_next_writer_waits_for_all(plan):
    x = Coherence(8, {})
    writer = plan.use(A, (x, 0, 8, WRITE))
    readers = [plan.use(A, (x, 0, 8, READ)) for _ in range(2)]
    assert [(reader.sources, reader.after) for reader in readers] == [([writer], [])] * 2
    overwriter = plan.use(B, (x, 0, 8, WRITE))
    assert (overwriter.sources, set(overwriter.after)) == ([], {writer, *readers})
    assert (x.places(0, 8), plan.migrations) == ({B}, [])


def test_only_missing_ranges_migrate_and_neighbours_go_together(plan):
    x = Coherence(8, {})
    for place, lo, hi in [(A, 0, 2), (A, 2, 4), (B, 4, 6)]:
        plan.use(place, (x, lo, hi, WRITE))
    for _ in range(2):
        plan.use(B, (x, 1, 8, READ))
    assert [migration[:3] for migration in plan.migrations] == [(A, 1, 4)]
    assert (x.places(1, 4), x.places(0, 4), x.is_written(6, 8)) == ({A, B}, {A}, False)


def test_a_spoiled_range_fails_its_readers_until_it_is_overwritten(plan):
    x = Coherence(8, {})
    plan.finish(plan.use(A, (x, 0, 8, WRITE)))
    failure = plan.fail(plan.use(A, (x, 0, 4, READ_WRITE)))
    assert plan.use(B, (x, 3, 4, READ)).failure is failure
    assert plan.use(A, (x, 4, 8, READ)).failure is None
    plan.use(B, (x, 0, 4, WRITE))
    assert plan.use(B, (x, 0, 4, READ)).failure is None


def test_a_failed_migration_is_made_again(plan):
    x = Coherence(8, {})
    plan.finish(plan.use(A, (x, 0, 8, WRITE)))
    plan.use(B, (x, 0, 8, READ))
    plan.fail(plan.migrations[0][3])
    assert x.places(0, 8) == {A}
    assert plan.use(B, (x, 0, 8, READ)).sources == [plan.migrations[1][3]]


def test_a_migration_that_ends_at_once_brings_only_its_own_rows(plan):
    x, migrate = Coherence(8, {}), plan._migrate
    plan.finish(plan.use(A, (x, 0, 8, WRITE)))

    def at_once(*args):
        arrivals = migrate(*args)
        plan.finish(arrivals[0])
        return arrivals

    plan._migrate = at_once
    plan.use(B, (x, 2, 4, READ))
    assert (x.places(2, 4), x.places(0, 2), x.places(4, 8)) == ({A, B}, {A}, {A})


def test_only_a_spare_replica_can_be_dropped(plan):
    x = Coherence(8, {})
    plan.finish(plan.use(A, (x, 0, 8, WRITE)))
    reader = plan.use(B, (x, 0, 8, READ))
    x.drop_spare(A, 0, 8)
    assert x.places(0, 8) == {A, B}
    plan.finish(plan.migrations[0][3], reader)
    x.drop_spare(A, 0, 4)
    x.drop_spare(B, 0, 8)
    assert (x.places(0, 4), x.places(4, 8)) == ({B}, {A})


@pytest.mark.parametrize("seed", range(30))
def test_in_any_order_of_ending_conflicting_uses_keep_call_order_and_fragments_merge(plan, seed):
    rng, x = random.Random(seed), Coherence(16, {})
    plan.finish(plan.use(A, (x, 0, 16, WRITE)))
    plan.started.clear()
    uses, ended = {}, []

    def end_one():
        ended.append(plan.started.pop(rng.randrange(len(plan.started))))
        plan.finish(ended[-1])

    for _ in range(40):
        lo, hi = sorted(rng.sample(range(17), 2))
        mode = rng.choice([READ, WRITE, READ_WRITE])
        uses[plan.use(A, (x, lo, hi, mode))] = lo, hi, mode
        if rng.random() < 0.5:
            end_one()
    while plan.started:
        end_one()
    for (early, (lo, hi, mode)), (late, (lo2, hi2, mode2)) in itertools.combinations(
        uses.items(), 2
    ):
        if lo < hi2 and lo2 < hi and (mode | mode2) & WRITE:
            assert ended.index(early) < ended.index(late)
    assert {node.state for node in uses} == {RETIRED}
    assert spans(x) == [(0, 16)]


def test_host_arrays_share_data_by_elements(plan):
    loans, host = plan.graph.loans, np.zeros(8)
    reader, writer = plan.node(), plan.node()
    loans.read(reader, host[:4], [], [])
    loans.write(writer, host[2::2], after := [])
    assert after == [reader]
    for view, wanted in [(host[4:5], [writer]), (host[3::2], []), (host[:2], [])]:
        loans.read(plan.node(), view, after := [], sources := [])
        assert (after, sources) == ([], wanted)


def test_a_host_array_is_spoiled_until_its_failure_is_seen(plan):
    graph, host, writer = plan.graph, np.zeros(8), plan.node()
    writer.loan = graph.loans.write(writer, host, [])
    graph.add(writer, [], [])
    failure = graph.fail_with(writer, OSError())
    plan.run()
    assert graph.loans.writers(host) == [writer]
    failure.see()
    assert graph.loans.writers(host) == []
