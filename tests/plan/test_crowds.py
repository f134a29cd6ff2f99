"""Many pending uses of one buffer or array: the order stays right, and the cost in proportion."""

import itertools
import random

import numpy as np
import pytest

from aiocl._core import node as nodes
from aiocl._core.coherence import Coherence
from aiocl._core.footprints import FootprintMap, footprint_of
from aiocl._core.node import GIVEN, READ, READ_WRITE, RETIRED, WRITE
from tests.plan.support import Place, Plan
from tests.support import counting_steps

A, B, HOST = Place("a"), Place("b"), Place("host")


def borrow(plan, array, writes):
    node, after, sources, loans = plan.node(), [], [], plan.graph.loans
    node.loan = (
        loans.write(node, array, after) if writes else loans.read(node, array, after, sources)
    )
    plan.graph.add(node, after, sources)
    plan.run()
    return node


def drain(plan):
    while plan.started:
        plan.finish(plan.started.pop())


def random_view(rng, host):
    cuts = []
    for length in host.shape:
        lo, hi = sorted(rng.sample(range(length + 1), 2))
        cuts.append(rng.choice([slice(None), slice(lo, hi), slice(lo, None, 2), slice(lo, lo + 1)]))
    view = host[tuple(cuts)]
    return rng.choice(
        [view, view.T, view[::-1], host.ravel()[rng.randrange(9) :: rng.randrange(1, 9)]]
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_use_fails_exactly_if_its_rows_are_spoiled(plan, monkeypatch, seed):
    monkeypatch.setattr(nodes, "FEW", 1 + seed % 3)
    rng, x = random.Random(seed), Coherence(32, {HOST: GIVEN})
    spoiled, uses, doomed, failing, ended = np.zeros(32, bool), {}, set(), set(), []

    def end_one():
        ended.append(node := plan.started.pop(rng.randrange(len(plan.started))))
        (plan.fail if node in failing else plan.finish)(node)

    def migrate(coherence, run, cause):
        copy = plan.node(cause.device, [(coherence, run.lo, run.hi, READ)], internal=True)
        plan.graph.add(copy, list(run.sources), [])
        return [
            plan.graph.join([copy], [source], [(coherence, segment.lo, segment.hi, READ)])
            for source, segment in zip(run.sources, run.segments, strict=True)
        ]

    plan._migrate = migrate
    for _ in range(120):
        mode = rng.choice([READ, READ, WRITE, WRITE, READ_WRITE])
        lo, hi = sorted(rng.sample(range(33), 2))
        if mode != READ and rng.random() < 0.9:
            hi = lo + 1
        node = plan.use(rng.choice([A, B]), (x, lo, hi, mode))
        uses[node] = lo, hi, mode
        if rng.random() < 0.03:
            failing.add(node)
        if node in failing or (mode & READ and spoiled[lo:hi].any()):
            doomed.add(node)
        if mode & WRITE:
            spoiled[lo:hi] = node in doomed
        while plan.started and rng.random() < 0.3:
            end_one()
    while plan.started:
        end_one()
    assert {node for node in uses if node.failure is not None} == doomed
    assert {node.state for node in uses} == {RETIRED}
    assert not list(x.unfinished())
    ran = [(node, *uses[node]) for node in uses if node in ended]
    for (early, lo, hi, mode), (late, lo2, hi2, mode2) in itertools.combinations(ran, 2):
        if lo < hi2 and lo2 < hi and (mode | mode2) & WRITE:
            assert ended.index(early) < ended.index(late)


@pytest.mark.parametrize("seed", range(20))
def test_the_map_finds_exactly_the_views_that_share_an_element(seed):
    rng, host, views, found = random.Random(seed), np.zeros((4, 6, 5)), {}, FootprintMap()
    for _ in range(40):
        view = random_view(rng, host)
        expected = {key for key, other in views.items() if np.shares_memory(view, other)}
        footprint = footprint_of(view)
        assert set(found.touching(footprint)) == expected
        found.add(footprint, None)
        views[footprint] = view
        if rng.random() < 0.2:
            found.remove(gone := rng.choice(list(views)))
            del views[gone]


@pytest.mark.parametrize("seed", range(20))
def test_uses_of_one_element_of_a_host_array_keep_call_order(plan, monkeypatch, seed):
    monkeypatch.setattr(nodes, "FEW", 1 + seed % 3)
    rng, host, uses, ended = random.Random(seed), np.zeros((4, 6, 5)), [], []
    for _ in range(60):
        view, writes = random_view(rng, host), rng.random() < 0.4
        uses.append((borrow(plan, view, writes), view, writes))
    while plan.started:
        ended.append(plan.started.pop(rng.randrange(len(plan.started))))
        plan.finish(ended[-1])
    for (early, one, writes), (late, other, writes2) in itertools.combinations(uses, 2):
        if (writes or writes2) and np.shares_memory(one, other):
            assert ended.index(early) < ended.index(late)
    assert not plan.graph.loans.writes


@pytest.mark.parametrize("seed", range(20))
def test_a_use_waits_for_none_that_it_does_not_conflict_with(plan, monkeypatch, seed):
    monkeypatch.setattr(nodes, "FEW", 1 + seed % 3)
    rng, x, uses = random.Random(seed), Coherence(40, {A: GIVEN}), {}
    for _ in range(60):
        lo, hi = sorted(rng.sample(range(41), 2))
        use = (lo, lo + 1, WRITE) if rng.random() < 0.2 else (lo, hi, READ)
        uses[plan.use(A, (x, *use))] = use
    while uses:
        pending = list(uses.items())
        free = {
            node
            for index, (node, (lo, hi, mode)) in enumerate(pending)
            if not any(lo < b and a < hi and (mode | m) & WRITE for _, (a, b, m) in pending[:index])
        }
        assert set(plan.started) == free
        del uses[node := plan.started.pop(rng.randrange(len(plan.started)))]
        plan.finish(node)


def test_a_node_that_reads_a_part_and_the_whole_is_forgotten(plan):
    x = Coherence(8, {A: GIVEN})
    plan.finish(plan.use(A, (x, 0, 1, READ), (x, 0, 8, READ)))
    assert not list(x.unfinished())


def rows(n, mode):
    return [(2 * i, 2 * i + 1, mode) for i in range(n)]


def wholes(n, mode):
    return [(0, 2 * n, mode)] * n


def windows(n, mode):
    return [(i, i + n, mode) for i in range(n)]


def in_turn(*sequences):
    return list(itertools.chain(*zip(*sequences, strict=True)))


MIXES = {
    "whole reads, then row reads": lambda n: wholes(n, READ) + rows(n, READ),
    "whole reads, then row writes": lambda n: wholes(n, READ) + rows(n, WRITE),
    "row writes, then whole reads": lambda n: rows(n, WRITE) + wholes(n, READ),
    "whole writes, then row writes": lambda n: wholes(n, WRITE) + rows(n, WRITE),
    "row writes and whole reads in turn": lambda n: in_turn(rows(n, WRITE), wholes(n, READ)),
    "windows read, then row writes": lambda n: windows(n, READ) + rows(n, WRITE),
    "windows and row writes at random": lambda n: random.Random(0).sample(
        windows(n, READ) + rows(n, WRITE), 2 * n
    ),
    "row writes, then windows read": lambda n: rows(n, WRITE) + windows(n, READ),
    "windows written and read in turn": lambda n: in_turn(windows(n, WRITE), windows(n, READ)),
}


def cost_of(work, n):
    plan, edges = Plan(), []

    class Counter:
        def added(self, node):
            edges.append(len(node.after) + len(node.sources))

        def concluded(self, node):
            pass

    plan.graph.observers.append(Counter())
    with counting_steps() as steps:
        work(plan, n)
        drain(plan)
    return steps[0], sum(edges)


def assert_in_proportion(work):
    """Eight times the size would be 64 times the cost, if it were quadratic."""
    for small, large in zip(cost_of(work, 100), cost_of(work, 800), strict=True):
        assert large < 20 * max(small, 100)


@pytest.mark.parametrize("finished", [False, True], ids=["pending", "finished"])
@pytest.mark.parametrize("mix", MIXES)
def test_the_cost_of_a_mix_of_uses_is_in_proportion(mix, finished):
    def work(plan, n):
        x = Coherence(2 * n, {HOST: GIVEN})
        for use in MIXES[mix](n):
            plan.use(A, (x, *use))
            if finished:
                drain(plan)

    assert_in_proportion(work)


HOST_MIXES = {
    "columns in turn": lambda h, n: [(h[..., i], w) for i in range(n) for w in (True, False)],
    "columns written, then read": lambda h, n: [(h[..., i], w) for w in (1, 0) for i in range(n)],
    "columns read, then written": lambda h, n: [(h[..., i], w) for w in (0, 1) for i in range(n)],
    "a triangle of columns": lambda h, n: [
        (c[i:, i], 1) for c in [np.zeros((n + 1, n))] for i in range(n)
    ],
    "windows read": lambda h, n: [(h.ravel()[i : i + n], not i) for i in range(n)],
    "windows written": lambda h, n: [(h.ravel()[i : i + n], True) for i in range(n)],
    "all read, then elements": lambda h, n: (
        [(h, 0)] * n + [(h[0, 0, i : i + 1], 1) for i in range(n)]
    ),
}


@pytest.mark.parametrize("mix", HOST_MIXES)
def test_the_cost_of_a_mix_of_host_arrays_is_in_proportion(mix):
    def work(plan, n):
        for view, writes in HOST_MIXES[mix](np.zeros((2, 3, n)), n):
            borrow(plan, view, writes)

    assert_in_proportion(work)
