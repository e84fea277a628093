import collections
import itertools

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from nodestage.trainer.order import SampleOrder, uniforms, validation_batches

sizes = st.integers(1, 150)
worlds = st.integers(1, 9)


def global_steps(order, world, first, count, least=1):
    ranks = [itertools.islice(order.training(first, r, world, least), count) for r in range(world)]
    steps = []
    for batches in zip(*ranks, strict=True):
        counted = [s for batch in batches for s in batch.samples[: batch.counted].tolist()]
        assert {batch.global_size for batch in batches} == {len(counted)}
        most = max(-(-order.batch_size // world), least)
        assert all(least <= len(batch.samples) <= most for batch in batches)
        steps.append(counted)
    return steps


@example(101, 16, 3, 0, 2)
@given(sizes, sizes, worlds, st.integers(0, 2**63 - 1), st.integers(1, 2))
def test_each_epoch_has_every_sample_once_on_any_ranks(samples, batch_size, world, seed, least):
    order = SampleOrder(samples, batch_size, seed)
    per_epoch = order.steps_per_epoch
    steps = global_steps(order, world, 0, 4 * per_epoch, least)
    for epoch in (steps[n * per_epoch : (n + 1) * per_epoch] for n in range(4)):
        assert sorted(itertools.chain(*epoch)) == list(range(samples))
    assert all(min(samples, batch_size // 2) <= len(step) <= batch_size for step in steps)


@given(sizes, sizes, worlds, worlds, st.integers(0, 40))
def test_resuming_on_other_ranks_sees_the_same_steps(samples, batch_size, before, after, step):
    order = SampleOrder(samples, batch_size, 7)
    assert global_steps(order, after, step, 3) == global_steps(order, before, 0, step + 3)[step:]


@example(11, 2, 4)
@example(2, 4, 4)
@given(sizes, st.integers(1, 20), worlds)
def test_validation_counts_each_sample_once(samples, most, world):
    batches = [b for rank in range(world) for b in validation_batches(samples, most, rank, world)]
    assert np.concatenate([batch.samples for batch in batches]).tolist() == list(range(samples))
    assert all(0 < len(batch.samples) <= most for batch in batches)


@given(sizes, sizes, worlds, st.integers(1, 5))
def test_a_step_in_parts_has_the_same_samples_and_each_part_fits(samples, batch_size, world, parts):
    order = SampleOrder(samples, batch_size, 5)
    most = max(-(-order.most_for_a_rank(world) // parts), 2)
    for rank in range(world):
        split = order.training(0, rank, world, 2, parts)
        for whole in itertools.islice(order.training(0, rank, world, 2), order.steps_per_epoch):
            pieces = list(itertools.islice(split, parts))
            counted = np.concatenate([piece.samples[: piece.counted] for piece in pieces])
            assert counted.tolist() == whole.samples[: whole.counted].tolist()
            assert all(2 <= len(piece.samples) <= most for piece in pieces)


def test_epochs_and_seeds_differ_and_draws_are_uniform():
    orders = [
        global_steps(SampleOrder(50, 50, seed), 1, epoch, 1)
        for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    ]
    assert len(set(map(str, orders))) == 3
    draws = uniforms(0, 0, np.arange(20_000), 3)
    assert np.allclose(draws.mean(axis=1), 0.5, atol=0.01)
    assert np.allclose(np.corrcoef(draws), np.eye(3), atol=0.03)


@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 3)), min_size=1, max_size=4),
    st.integers(1, 50),
)
def test_with_shares_all_ranks_take_the_same_steps_and_every_sample_once(nodes, batch_size):
    shares = tuple(held for held, _ in nodes)
    sizes, counted = set(), collections.Counter()
    for node, (held, ranks) in enumerate(nodes):
        order, seen = SampleOrder(sum(shares), batch_size, 3, shares, node), []
        for rank in range(ranks):
            batches = list(
                itertools.islice(order.training(0, rank, ranks, 2), order.steps_per_epoch)
            )
            assert all(2 <= len(b.samples) <= max(order.most_for_a_rank(ranks), 2) for b in batches)
            seen += [sample for batch in batches for sample in batch.samples[: batch.counted]]
            sizes.add(tuple(batch.global_size for batch in batches))
            counted.update(dict(enumerate(batch.counted for batch in batches)))
        assert sorted(seen) == list(range(held))
    assert sizes == {tuple(counted[step] for step in range(len(counted)))}


def test_equal_shares_are_shuffled_apart():
    """Or else a step would take the same classes from every node."""
    orders = [SampleOrder(3000, 3000, 0, (1000,) * 3, node) for node in range(3)]
    classes = [next(order.training(0, 0, 1, 1)).samples // 100 for order in orders]
    assert np.allclose(np.corrcoef(classes), np.eye(3), atol=0.1)
