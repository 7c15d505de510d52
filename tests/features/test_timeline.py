"""`Timeline` against loops over its events."""

import numpy as np

from nodeloom.backends.numba import timeline as kernels
from nodeloom.features.timeline import Events, Timeline

NODE_COUNT = 12


def create_events(count, seed, first_time=0):
    rng = np.random.default_rng(seed)
    sources, targets = rng.integers(NODE_COUNT, size=(2, count), dtype=np.int32)
    times = (first_time + rng.integers(100, size=count)).astype(float)
    return Events(sources, targets, times, rng.random(count, np.float32), rng.random(count) < 0.2)


def test_compute_features_counts_only_strictly_earlier_events():
    events = create_events(400, 0)
    timeline = Timeline.from_events(events, NODE_COUNT)
    queries = create_events(200, 1)
    pairs = np.column_stack(queries[:2])
    no_vectors = np.empty((NODE_COUNT, 0), np.float32)
    features = timeline.compute_features(pairs, timeline.find_cutoffs(queries.times), queries.times, no_vectors)
    for (source, target), time, row in zip(pairs, queries.times, features, strict=True):
        is_visible = (events.times < time) & ~events.is_context
        masks = {
            kernels.SOURCE_OUTGOING: events.sources == source,
            kernels.TARGET_INCOMING: events.targets == target,
            kernels.PAIR: (events.sources == source) & (events.targets == target),
            kernels.REVERSE_PAIR: (events.sources == target) & (events.targets == source),
        }
        for column, mask in masks.items():
            ages = np.sort(np.append(time - events.times[is_visible & mask], [kernels.NO_EVENT_AGE] * 2))
            assert row[column : column + 3].tolist() == np.float32([len(ages) - 2, *ages[:2]]).tolist()
        is_earlier = events.times < time
        neighbors = {
            *events.targets[is_earlier & (events.sources == target)],
            *events.sources[is_earlier & (events.targets == target)],
        }
        assert row[kernels.TARGET_CONTACTS] == len(neighbors) + (target in neighbors)


def test_add_events_in_or_out_of_order_equals_from_events():
    parts = [create_events(30, 0)]
    timeline = Timeline.from_events(parts[0], NODE_COUNT)
    for seed in range(1, 40):
        parts.append(create_events(seed % 5, seed, 20 * seed))
        timeline = timeline.add_events(parts[-1])
        expected = Timeline.from_events(Events(*map(np.concatenate, zip(*parts, strict=True))), NODE_COUNT)
        for name in "offsets", "by_time", "by_neighbor", "events":
            assert np.array_equal(getattr(timeline, name), getattr(expected, name))
