"""The pure parts of a stream: what is fetched and evicted, where files stay, and who reads what."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nodestage.node.streaming.homes import NO_HOME, choose_homes
from nodestage.node.streaming.schedule import Schedule
from nodestage.streaming.dealing import MIXED, files_for
from nodestage.trainer.shard_order import EpochOfShards, sample_ids, shuffle

SIZES = st.lists(st.integers(1, 9), min_size=6, max_size=40)
RANKS = st.lists(st.integers(1, 4), min_size=1, max_size=3)


@settings(max_examples=60)
@given(SIZES, st.integers(1, 3), st.integers(0, 60), st.randoms(use_true_random=True))
def test_in_any_order_of_arrival_readers_finish_within_the_room(costs, readers, spare, rng):
    room, files = readers * max(costs) + spare, range(len(costs))
    stays = bytearray(rng.random() < 0.4 for _ in files)  # perhaps more than there is room for
    schedule = Schedule(costs, stays, room, room // 2, files)
    orders = {schedule.join(): rng.sample(files, len(files)) for _ in range(readers)}
    for reader, order in orders.items():
        schedule.hold(reader, order[:1])
        schedule.announce(reader, order[1:])
    disk, coming = set(), []
    while orders:
        moves = schedule.moves(rng.choice((0, 20)), rng.choice((0, 20)))
        assert not {order[0] for order in orders.values()}.union(coming) & set(moves.evict)
        disk -= set(moves.evict)
        assert not disk & set(moves.fetch)
        disk, coming = disk | set(moves.fetch), coming + moves.fetch
        assert sum(costs[file] for file in disk) == schedule.used_bytes <= room
        able = [reader for reader, order in orders.items() if schedule.is_here(order[0])]
        assert able or coming, "nothing can go on"
        if (turn := rng.choice(able + coming)) in coming:
            schedule.arrived(coming.pop(coming.index(turn)))
            continue
        assert orders[turn][0] in disk - set(coming)
        schedule.release(turn, [orders[turn].pop(0)])
        schedule.hold(turn, orders[turn][:1])
        if not orders[turn]:
            del orders[turn]
            schedule.leave(turn)


def test_files_come_as_they_are_wanted_and_the_background_last():
    schedule = Schedule([1] * 6, bytearray([1] * 6), 6, 6, range(6))
    schedule.announce(reader := schedule.join(), [5, 1])
    schedule.hold(reader, [3])
    assert schedule.moves(9, 9).fetch == [3, 5, 1, 0, 2, 4]


@given(SIZES, st.lists(st.integers(0, 150), min_size=1, max_size=4))
def test_no_home_keeps_more_than_its_room_and_little_room_is_wasted(costs, keep):
    homes = choose_homes(costs, range(len(keep)), keep)
    for node, room in enumerate(keep):
        left = room - sum(cost for cost, home in zip(costs, homes, strict=True) if home == node)
        assert left >= 0 and (NO_HOME not in homes or left < max(costs))


@given(SIZES, RANKS, st.none() | st.integers(), st.integers(0, 9))
def test_each_file_has_one_reader_and_bytes_follow_the_weights(sizes, weights, seed, epoch):
    dealt = [files_for(reader, sizes, weights, seed, epoch) for reader in range(len(weights))]
    assert sorted(file for own in dealt for file in own) == list(range(len(sizes)))
    loads = [sum(sizes[f] for f in own) / w for own, w in zip(dealt, weights, strict=True)]
    assert max(loads) - min(loads) <= max(sizes) + 1e-9


def test_files_in_a_row_come_from_all_over_the_listing_and_epochs_differ():
    first, second = (files_for(1, [5] * 720, [1] * 3, 0, epoch) for epoch in (0, 1))
    assert {file * MIXED // 720 for file in first[100 : 100 + MIXED]} == set(range(MIXED))
    assert len(set(first) & set(second)) < 120


@settings(max_examples=50)
@given(SIZES, RANKS, st.sampled_from([1, 2, 12]), st.integers(1, 30), st.integers(0, 99))
def test_every_sample_of_the_shards_comes_once_in_equal_steps(counts, ranks, mixed, steps, seed):
    sizes, taken = [count * 100 + seed for count in counts], []
    for node in range(len(ranks)):
        plan = EpochOfShards(sizes, ranks, node, mixed=mixed, steps=steps, seed=seed, epoch=1)
        for stretch in (each for step in range(steps) for each in plan.stretches(step)):
            ids = sample_ids(stretch.shard, counts[stretch.shard])
            taken += stretch.rows(*shuffle(ids, seed, 1)).tolist()
    assert sorted(taken) == np.concatenate([*map(sample_ids, range(99), counts)]).tolist()
