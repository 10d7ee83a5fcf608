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
    free = np.append(sender_free_at, _NEVER).astype(np.int64)
    lane = np.append(sender[order], len(sender_free_at)).astype(np.intp)
    partner = np.append((sender ^ paired)[order], len(sender_free_at)).astype(np.intp)
    lanes = lane[upcoming]
    flat_upcoming, flat_lanes = upcoming.ravel(), lanes.ravel()  # One index is far quicker than two.
    shift, duration = int(paired.any()), duration[order].astype(np.int64)
    slack = int(np.median(duration)) // 2
    to_send = total_by(lane[:-1], duration, len(free))
    to_receive = total_by(audience[order], duration, len(receiver_free_at))
    # A lower bound on each audience's next start.
    waiting = np.where(upcoming[:, 0] < count, receiver_free_at, _NEVER)
    times = np.empty(count, np.int32)
    while (now := waiting.min()) < _NEVER:
        (active,) = (waiting <= now + slack).nonzero()
        ready = free.take(offered := lanes.take(active, axis=0))
        if shift:
            np.maximum(ready, free.take(partner.take(upcoming.take(active, axis=0))), out=ready)
        np.maximum(ready, receiver_free_at[active][:, None], out=ready)
        column = (ready * _WORK - to_send.take(offered)).argmin(axis=1)
        waiting[active] = start = ready.ravel()[np.arange(0, ready.size, _LOOKAHEAD) + column]
        place = active * _LOOKAHEAD + column
        won = _least(flat_lanes[place] >> shift, start * _WORK - to_receive[active], len(free))
        (won,) = (won & (start <= min(now + slack, _NEVER - 1))).nonzero()
        active, place, start = active[won], place[won], start[won]
        booked, sending, later = flat_upcoming[place], flat_lanes[place], following[active]
        times[booked], cycles = start, duration[booked]
        to_send[sending] -= cycles
        to_receive[active] -= cycles
        waiting[active] = receiver_free_at[active] = free[sending] = free[partner[booked]] = start + cycles
        following[active] = later + 1
        later[later >= stops[active]] = count
        flat_upcoming[place], flat_lanes[place] = later, lane[later]
    sender_free_at[:] = free[:-1]
    times[order] = times.copy()
    return times


def _least(lane: Ints, rank: Ints, lanes: int) -> Ints:
    """Marks the claim of least rank on each lane, and the first of equal ones."""
    claims = rank * len(rank) + np.arange(len(rank))
    best = np.empty(lanes, np.int64)
    best[lane] = claims
    np.minimum.at(best, lane, claims)
    won: Ints = claims == best[lane]
    return won


def _scrambled(count: int) -> Ints:
    """A fixed permutation of 32-bit numbers, applied to 0..count."""
    mixed = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)
    return mixed ^ mixed >> 13
