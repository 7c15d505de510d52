"""Kernels over a `Timeline`: the features of a node pair from the events before a cutoff.

Events are numbered in order of time. Row `CHANNEL_COUNT * node + channel` lists a node's events twice: in `by_time`
as `event << 32 | neighbor`, and in `by_neighbor` as `neighbor << 32 | event`. Both are ascending within a row.
"""

import numpy as np

from nodeloom.backends.array_types import Float32Array, Float64Array, Int32Array, Int64Array
from nodeloom.backends.numba.jit import inline, kernel
from nodeloom.backends.numba.pair_scores import dot
from nodeloom.backends.numba.row_search import search_codes

# The channels. CONTEXT has the other edge types, in both directions. CONTACTS repeats the first event between two
# nodes, in both directions, so it lists each neighbor once.
OUTGOING, INCOMING, CONTEXT, CONTACTS = range(4)
CHANNEL_COUNT = 4
LOW_BITS = 2**32 - 1
NO_EVENT_AGE = 1e30
WINDOWS = (32, 256, 2048, 16384)  # in events of the whole graph, so that they follow its activity
RECENT_COUNT = 24  # of a row's latest events, which paths follow
SECOND_HOP_COUNT = 12
TRANSITION_SOURCE_COUNT = 3  # of the source's latest targets, whose successors in other sequences are counted
POSITION_DECAY = 0.85
CONTACT_COUNT = 64  # of a node's latest contacts, which paths follow
PATH_SCRATCH_WIDTH = 8
PATH_SUM_COUNT = 7

# Columns of the output. A history has the count, five ages and a count for each window.
WINDOW_COUNTS = 6
HISTORY_WIDTH = WINDOW_COUNTS + len(WINDOWS)
SOURCE_OUTGOING, SOURCE_INCOMING, SOURCE_CONTACTS, SOURCE_SUMMARY = range(0, 4 * HISTORY_WIDTH, HISTORY_WIDTH)
TARGET_OUTGOING = SOURCE_SUMMARY + 4
TARGET_INCOMING = TARGET_OUTGOING + HISTORY_WIDTH
TARGET_CONTACTS = TARGET_INCOMING + HISTORY_WIDTH
PAIR = TARGET_CONTACTS + HISTORY_WIDTH
REVERSE_PAIR = PAIR + HISTORY_WIDTH
INTERVENING = REVERSE_PAIR + HISTORY_WIDTH
PATHS = INTERVENING + 6
RECENT_SHARE = PATHS  # of the target among the source's latest outgoing events
OTHER = PATHS + PATH_SCRATCH_WIDTH + PATH_SUM_COUNT
FEATURE_COUNT = OTHER + 10

TimelineIndex = tuple[Int64Array, Int64Array, Int64Array]  # offsets, by_time, by_neighbor


@inline
def find_events(index: TimelineIndex, node: int, channel: int, cutoff: int) -> tuple[int, int]:
    """Return the range in `by_time` of the node's events before `cutoff`."""
    row = CHANNEL_COUNT * node + channel
    return index[0][row], search_codes(index[1], index[0][row], index[0][row + 1], cutoff << 32)


@inline
def find_pair_events(index: TimelineIndex, node: int, channel: int, neighbor: int, cutoff: int) -> tuple[int, int]:
    """Return the range in `by_neighbor` of the node's events with `neighbor` before `cutoff`."""
    row = CHANNEL_COUNT * node + channel
    start = search_codes(index[2], index[0][row], index[0][row + 1], neighbor << 32)
    return start, search_codes(index[2], start, index[0][row + 1], neighbor << 32 | cutoff)


@inline
def write_history(
    codes: Int64Array, shift: int, span: tuple[int, int], times: Float64Array, cutoff: int, now: float,
    out: Float32Array,
) -> int:  # fmt: skip
    """Describe the events `codes[span]`, which are stored `shift` bits up. Return the latest, or -1."""
    start, stop = span
    out[0] = stop - start
    out[1:WINDOW_COUNTS] = NO_EVENT_AGE
    out[WINDOW_COUNTS:HISTORY_WIDTH] = 0
    if start == stop:
        return -1
    for column, position in ((1, stop - 1), (2, stop - 2), (3, stop - 5), (4, start)):
        if position >= start:
            out[column] = min(max(now - times[codes[position] >> shift & LOW_BITS], 0), NO_EVENT_AGE)
    latest = int(codes[stop - 1] >> shift & LOW_BITS)
    out[5] = cutoff - latest
    prefix = codes[start] & ~LOW_BITS if shift == 0 else 0
    for window in range(len(WINDOWS) - 1, -1, -1):
        if cutoff - latest > WINDOWS[window]:
            break
        start = search_codes(codes, start, stop, prefix | max(cutoff - WINDOWS[window], 0) << shift)
        out[WINDOW_COUNTS + window] = stop - start
    return latest


@inline
def count_events_after(by_time: Int64Array, span: tuple[int, int], event: int) -> float:
    if event < 0:
        return NO_EVENT_AGE
    return span[1] - search_codes(by_time, span[0], span[1], event + 1 << 32)


@inline
def average_strengths(by_time: Int64Array, span: tuple[int, int], strengths: Float32Array) -> float:
    """Return the mean strength of the latest events, shrunk toward 1."""
    total = 1.0
    for position in range(max(span[0], span[1] - RECENT_COUNT), span[1]):
        total += strengths[by_time[position] >> 32]
    return total / (1 + min(span[1] - span[0], RECENT_COUNT))


@inline
def mark_reached(paths: Float32Array, reached: Int32Array, count: int, node: int, column: int, weight: float) -> int:
    """Add `weight` to a node's `column`. Append a new node to `reached`, and return the length of that list."""
    is_new = paths[node, PATH_SCRATCH_WIDTH - 1] == 0
    reached[count] = node
    paths[node, PATH_SCRATCH_WIDTH - 1] += 1
    paths[node, column] += weight
    return count + 1 if is_new else count


@inline
def expand_source(
    index: TimelineIndex, strengths: Float32Array, source: int, cutoff: int, paths: Float32Array, reached: Int32Array
) -> int:
    """Fill `paths` for the nodes within two recent events of `source`, and return how many are listed in `reached`.

    The columns are: the share of the source's latest outgoing events; one hop, outgoing and other, by recency; two
    hops, by recency within each row, by degree, and by age in events; transitions; and the number of visits.
    """
    by_time = index[1]
    count = 0
    for channel in range(CONTACTS):
        start, stop = find_events(index, source, channel, cutoff)
        start = max(start, stop - RECENT_COUNT)
        decay = 1.0
        for position in range(stop - 1, start - 1, -1):
            middle = by_time[position] & LOW_BITS
            strength = strengths[by_time[position] >> 32]
            count = mark_reached(paths, reached, count, middle, 1 if channel == OUTGOING else 2, decay * strength)
            if channel == OUTGOING:
                paths[middle, 0] += 1 / (stop - start)
            for middle_channel in range(CONTACTS):
                first, last = find_events(index, middle, middle_channel, cutoff)
                weight = decay * strength
                for other in range(last - 1, max(first, last - SECOND_HOP_COUNT) - 1, -1):
                    node = by_time[other] & LOW_BITS
                    event = by_time[other] >> 32
                    if node == source:
                        continue
                    count = mark_reached(paths, reached, count, node, 3, weight * strengths[event])
                    paths[node, 5] += 1 / (WINDOWS[0] + 2 * cutoff - event - (by_time[position] >> 32))
                    weight *= POSITION_DECAY
                if channel == OUTGOING and middle_channel == INCOMING and stop - position <= TRANSITION_SOURCE_COUNT:
                    first = max(first, last - 2 * RECENT_COUNT)
                    for other in range(first, last):
                        row = CHANNEL_COUNT * (by_time[other] & LOW_BITS) + OUTGOING
                        after = search_codes(by_time, index[0][row], index[0][row + 1], (by_time[other] | LOW_BITS) + 1)
                        if after < index[0][row + 1] and by_time[after] >> 32 < cutoff:
                            weight = 1 / ((stop - position) ** 2 * (2 + last - first))
                            count = mark_reached(paths, reached, count, by_time[after] & LOW_BITS, 6, weight)
            decay *= POSITION_DECAY
    start, stop = find_events(index, source, CONTACTS, cutoff)
    for position in range(max(start, stop - CONTACT_COUNT), stop):
        first, last = find_events(index, by_time[position] & LOW_BITS, CONTACTS, cutoff)
        weight = strengths[by_time[position] >> 32] / np.sqrt(last - first + 1)
        for other in range(max(first, last - CONTACT_COUNT), last):
            if by_time[other] & LOW_BITS != source:
                strength = strengths[by_time[other] >> 32]
                count = mark_reached(paths, reached, count, by_time[other] & LOW_BITS, 4, weight * strength)
    return count


@inline
def write_paths(
    index: TimelineIndex, strengths: Float32Array, target: int, cutoff: int, paths: Float32Array, out: Float32Array
) -> None:
    """Copy the target's row of `paths`, and extend the paths by one of the target's latest events."""
    for column in range(PATH_SCRATCH_WIDTH):
        out[column] = paths[target, column]
    sums = out[PATH_SCRATCH_WIDTH : PATH_SCRATCH_WIDTH + PATH_SUM_COUNT]
    sums[:] = 0
    for channel in range(CONTACTS):
        start, stop = find_events(index, target, channel, cutoff)
        start = max(start, stop - RECENT_COUNT)
        decay = 1.0
        for position in range(stop - 1, start - 1, -1):
            row = paths[index[1][position] & LOW_BITS]
            strength = strengths[index[1][position] >> 32]
            sums[0] += strength * (row[1] + row[2] > 0) / (2 + stop - start)
            sums[1] += strength * decay * row[3]
            sums[2] += strength * row[4] / (2 + stop - start)
            sums[3] += strength * row[5] / (WINDOWS[0] + cutoff - (index[1][position] >> 32))
            decay *= POSITION_DECAY
    start, stop = find_events(index, target, CONTACTS, cutoff)
    start = max(start, stop - CONTACT_COUNT)
    for position in range(start, stop):
        sums[4] += strengths[index[1][position] >> 32] * paths[index[1][position] & LOW_BITS, 4]
    sums[5] = sums[4] / (2 + stop - start)
    sums[6] = (sums[5] + 0.1) / (paths[target, 4] + 0.1)  # high where neighbors are of unlike kinds


@kernel
def compute_timeline_features(
    index: TimelineIndex, times: Float64Array, strengths: Float32Array, vectors: Float32Array, pairs: Int32Array,
    cutoffs: Int64Array, current_times: Float64Array, paths: Float32Array, reached: Int32Array, profile: Float32Array,
    out: Float32Array,
) -> None:  # fmt: skip
    """Fill `out[i]` from the events before number `cutoffs[i]`, with ages measured at `current_times[i]`.

    Consecutive pairs with equal source, cutoff and time share the source's work. `paths` has a row per node, and is
    zero before and after. `reached` has one more element than there are nodes. `profile` is as wide as `vectors`.
    """
    by_time = index[1]
    first = 0
    while first < len(pairs):
        source = pairs[first, 0]
        cutoff = cutoffs[first]
        now = current_times[first]
        shared = out[first]
        sent = find_events(index, source, OUTGOING, cutoff)
        received = find_events(index, source, INCOMING, cutoff)
        write_history(by_time, 32, sent, times, cutoff, now, shared[SOURCE_OUTGOING:])
        write_history(by_time, 32, received, times, cutoff, now, shared[SOURCE_INCOMING:])
        contacts = find_events(index, source, CONTACTS, cutoff)
        write_history(by_time, 32, contacts, times, cutoff, now, shared[SOURCE_CONTACTS:])
        reached_count = expand_source(index, strengths, source, cutoff, paths, reached)
        profile[:] = 0
        concentration = 0.0
        recent_count = min(sent[1] - sent[0], RECENT_COUNT)
        for position in range(sent[1] - recent_count, sent[1]):
            node = by_time[position] & LOW_BITS
            concentration += paths[node, 0] - 1 / recent_count
            for column in range(len(profile)):
                profile[column] += strengths[by_time[position] >> 32] * vectors[node, column] / recent_count
        shared[SOURCE_SUMMARY] = round(concentration * recent_count) / max(recent_count * (recent_count - 1), 1)
        shared[SOURCE_SUMMARY + 1] = average_strengths(by_time, sent, strengths)
        shared[SOURCE_SUMMARY + 2] = max(now - times[cutoff - 1], 0) if cutoff and now > -np.inf else 0
        shared[SOURCE_SUMMARY + 2] = min(shared[SOURCE_SUMMARY + 2], NO_EVENT_AGE)
        shared[SOURCE_SUMMARY + 3] = cutoff

        while first < len(pairs) and pairs[first, 0] == source and cutoffs[first] == cutoff:
            if current_times[first] != now:
                break
            target = pairs[first, 1]
            row = out[first]
            for column in range(TARGET_OUTGOING):
                row[column] = shared[column]
            target_sent = find_events(index, target, OUTGOING, cutoff)
            target_received = find_events(index, target, INCOMING, cutoff)
            write_history(by_time, 32, target_sent, times, cutoff, now, row[TARGET_OUTGOING:])
            write_history(by_time, 32, target_received, times, cutoff, now, row[TARGET_INCOMING:])
            span = find_events(index, target, CONTACTS, cutoff)
            write_history(by_time, 32, span, times, cutoff, now, row[TARGET_CONTACTS:])
            span = find_pair_events(index, source, OUTGOING, target, cutoff)
            latest = write_history(index[2], 0, span, times, cutoff, now, row[PAIR:])
            span = find_pair_events(index, source, INCOMING, target, cutoff)
            latest_reverse = write_history(index[2], 0, span, times, cutoff, now, row[REVERSE_PAIR:])
            row[INTERVENING] = count_events_after(by_time, sent, latest)
            row[INTERVENING + 1] = count_events_after(by_time, target_received, latest)
            row[INTERVENING + 2] = count_events_after(by_time, sent, latest_reverse)
            row[INTERVENING + 3] = count_events_after(by_time, received, latest_reverse)
            row[INTERVENING + 4] = count_events_after(by_time, target_sent, latest_reverse)
            row[INTERVENING + 5] = latest_reverse - latest if min(latest, latest_reverse) >= 0 else 0
            write_paths(index, strengths, target, cutoff, paths, row[PATHS:])
            span = find_pair_events(index, source, CONTEXT, target, cutoff)
            row[OTHER] = span[1] - span[0]
            row[OTHER + 1] = strengths[latest] if latest >= 0 else 1
            row[OTHER + 2] = average_strengths(by_time, target_received, strengths)
            row[OTHER + 3] = source == target
            row[OTHER + 4] = dot(vectors[source], vectors[target])
            row[OTHER + 5] = dot(profile, vectors[target])
            row[OTHER + 6] = min(row[TARGET_OUTGOING + 5], row[TARGET_INCOMING + 5])
            row[OTHER + 7] = min(row[TARGET_OUTGOING + 1], row[TARGET_INCOMING + 1])
            row[OTHER + 8] = min(row[PAIR + 1], row[REVERSE_PAIR + 1])
            row[OTHER + 9] = row[PATHS + PATH_SCRATCH_WIDTH + 5] / (2 + min(row[SOURCE_CONTACTS], CONTACT_COUNT))
            first += 1

        for node in reached[:reached_count]:
            paths[node] = 0
