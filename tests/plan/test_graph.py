"""The rules at the top of `_core/graph.py` and `_core/scopes.py`."""

import contextvars

from aiocl._core.graph import Spoils
from aiocl._core.node import FAILED, HELD, RETIRED, SUBMITTED
from aiocl._core.scopes import current_scope


def test_a_node_starts_when_all_its_prerequisites_have_retired(plan):
    first, second = plan.add(), plan.add()
    last = plan.add(after=[first], sources=[second])
    plan.finish(first)
    assert plan.started == [first, second]
    plan.finish(second)
    assert (plan.started[-1], plan.graph.pending) == (last, 1)


def test_queue_order_covers_only_a_prerequisite_that_is_submitted_to_the_same_queue(plan):
    first = plan.add(queue="a")
    same, other = plan.add(sources=[first], queue="a"), plan.add(sources=[first], queue="b")
    assert plan.started == [first]
    plan.submit(first, "a")
    later = plan.add(after=[first], queue="a")
    assert plan.started == [first, same, later]
    plan.finish(first)
    assert plan.started[-1] is other


def test_a_rider_starts_before_other_nodes_can_get_between_it_and_its_source(plan):
    first = plan.add(queue="a")
    other, rider = (plan.add(sources=[first], queue="a") for _ in range(2))
    rider.command.may_ride = True
    plan.submit(first, "a")
    assert plan.started == [first, rider, other]


def test_failure_follows_sources_and_not_mere_order(plan):
    first = plan.add()
    reader, overwriter = plan.add(sources=[first]), plan.add(after=[first])
    failure = plan.fail(first)
    late = plan.add(sources=[first])
    assert (reader.failure, late.failure, overwriter.failure) == (failure, failure, None)
    assert plan.started == [first, overwriter]
    assert failure.first() is first


def test_a_doomed_node_stays_submitted_and_stops_its_dependents(plan):
    first = plan.add(queue="a")
    plan.submit(first, "a")
    second = plan.add(sources=[first], queue="a")
    plan.submit(second, "a")
    in_line = plan.add(sources=[second], queue="a")
    failure = plan.fail(first)
    plan.graph.doom([second], Spoils())
    assert (second.state, second.failure, second.is_done()) == (SUBMITTED, failure, False)
    assert not plan.graph.may_start(in_line)
    assert in_line.failure is plan.add(sources=[second], queue="a").failure is failure


def test_a_withdrawn_node_passes_on_its_ordering_but_not_its_wait_for_a_source(plan):
    earlier_user, stuck_source = plan.add(), plan.add()
    withdrawn = plan.add(after=[earlier_user], sources=[stuck_source])
    overwriter = plan.add(after=[withdrawn])
    assert plan.graph.withdraw(withdrawn)
    plan.run()
    assert (withdrawn.state, overwriter.state, plan.dropped) == (FAILED, HELD, [withdrawn])
    assert overwriter not in plan.started
    plan.finish(earlier_user)
    assert (withdrawn.state, plan.started[-1]) == (RETIRED, overwriter)


def test_only_a_held_node_can_be_withdrawn(plan):
    node = plan.add()
    plan.submit(node)
    assert not plan.graph.withdraw(node)
    plan.graph.take_back(node)
    assert plan.graph.withdraw(node)


def test_a_long_chain_fails_in_slices(plan):
    chain = [plan.add()]
    for _ in range(5000):
        chain.append(plan.add(sources=chain[-1:]))
    plan.graph.withdraw(chain[0])
    plan.graph.advance()
    assert 4900 < plan.graph.pending < 5000
    plan.run()
    assert {node.state for node in chain} == {RETIRED}


def test_barriers_pass_in_order_and_ignore_later_nodes(plan):
    first = plan.add()
    early = plan.graph.barrier()
    second = plan.add()
    late = plan.graph.barrier()
    plan.add()
    plan.finish(second)
    assert (early.passed, late.passed) == (False, False)
    plan.finish(first)
    assert (early.passed, late.passed) == (True, True)


def test_the_ledger_reports_the_first_unseen_failure_once(plan):
    nodes = [plan.add() for _ in range(3)]
    plan.fail(nodes[0])
    unseen = [plan.graph.fail_with(node, OSError()) for node in nodes[1:]]
    assert plan.graph.ledger.report() is unseen[0]
    assert plan.graph.ledger.report() is None


def test_a_scope_withdraws_only_its_own_unneeded_work(plan):
    gate, scope = plan.add(), plan.graph.open_scope(of_job=False, priority=None)

    def in_scope():
        current_scope.set(scope)
        return [plan.add(sources=[gate]) for _ in range(2)]

    unwanted, needed = contextvars.copy_context().run(in_scope)
    plan.add(sources=[needed])
    scope.close(True, plan.graph.withdraw)
    assert (unwanted.failure.withdrawal, needed.failure) == (True, None)
