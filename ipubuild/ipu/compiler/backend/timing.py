"""Gives transfers start times, so that no send or receive lane carries two at once."""

import numpy as np

from ipubuild.ipu.chip.chip import Ints, total_by

_LOOKAHEAD = 16
_NEVER = 1 << 30
_WORK = 1 << 20  # More cycles than a lane has work for in one phase.


def book(
    sender: Ints, paired: Ints, audience: Ints, duration: Ints, sender_free_at: Ints, receiver_free_at: Ints
) -> Ints:
    """Start times for transfers to disjoint audiences.

    `sender_free_at` is by tile, and `receiver_free_at` by audience. Both are advanced.
    In each round, the audiences that are free earliest pick, among their next few transfers, one whose
    sender is ready. Those that picked a sender already taken try again. The busiest lanes decide when the
    phase ends, so every tie goes to the lane that has the most work left.
    """
    count = len(sender)
    # Shuffled, since neighbouring audiences would otherwise all wait for the same sender first.
    order = np.argsort(audience.astype(np.int64) << 32 | _scrambled(count))
    stops = np.cumsum(np.bincount(audience, minlength=len(receiver_free_at)))
    upcoming = np.append(0, stops[:-1])[:, None] + np.arange(_LOOKAHEAD)
    following = upcoming[:, -1] + 1
    upcoming[upcoming >= stops[:, None]] = count
    # One more transfer, on a lane that is never free, fills the empty places.
    free = np.append(sender_free_at, _NEVER).astype(np.int32)
    lane = np.append(sender[order], len(sender_free_at)).astype(np.intp)
    partner = np.append((sender ^ paired)[order], len(sender_free_at)).astype(np.intp)
    lanes = lane[upcoming]
    shift, duration = int(paired.any()), duration[order]
    slack = int(np.median(duration)) // 2
    to_send = total_by(lane[:-1], duration, len(free))
    to_receive = total_by(audience[order], duration, len(receiver_free_at))
    # A lower bound on each audience's next start.
    waiting = np.where(upcoming[:, 0] < count, receiver_free_at, _NEVER)
    times = np.empty(count, np.int32)
    while (now := waiting.min()) < _NEVER:
        active = np.flatnonzero(waiting <= now + slack)
        ready = free.take(offered := lanes.take(active, axis=0))
        if shift:
            ready = np.maximum(ready, free[partner[upcoming[active]]])
        ready = np.maximum(ready, receiver_free_at[active, None])
        column = (ready * _WORK - to_send.take(offered)).argmin(axis=1)
        waiting[active] = start = ready[np.arange(len(active)), column]
        won = _least(lanes[active, column] >> shift, start * _WORK - to_receive[active])
        won &= start <= min(now + slack, _NEVER - 1)
        active, column, start = active[won], column[won], start[won]
        booked = upcoming[active, column]
        times[order[booked]] = start
        to_send[lane[booked]] -= duration[booked]
        to_receive[active] -= duration[booked]
        end = start + duration[booked]
        waiting[active] = receiver_free_at[active] = free[lane[booked]] = free[partner[booked]] = end
        later = np.where(following[active] < stops[active], following[active], count)
        upcoming[active, column], lanes[active, column] = later, lane[later]
        following[active] += 1
    sender_free_at[:] = free[:-1]
    return times


def _least(lane: Ints, rank: Ints) -> Ints:
    """Marks the claim of least rank on each lane, and the first of equal ones."""
    claims = rank * len(rank) + np.arange(len(rank))
    best = np.full(lane.max() + 1, claims.max())
    np.minimum.at(best, lane, claims)
    won: Ints = claims == best[lane]
    return won


def _scrambled(count: int) -> Ints:
    """A fixed permutation of 32-bit numbers, applied to 0..count."""
    mixed = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)
    return mixed ^ mixed >> 13
