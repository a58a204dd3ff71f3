"""Divides a step's units into micro-batches: few, even, and cut where they share least."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

from jumar.packing.tree import common_prefix, sort_key
from jumar.types import Tokens, Unit

KEYS_PER_TOKEN = 32  # bounds the work of gathering, where many short branches hang on one long prefix
_ROOTS_A_PASS = 25  # so that computing the root again in each costs 4% at most
ATTENTION_PARITY = 24_576  # the context at which a token's attention costs about as much as its weights


@dataclass(frozen=True)
class Load:
    """Units that travel together. Sizes are upper bounds, and exact for single samples that are neighbours."""

    units: tuple[int, ...] = ()
    tokens: int = 0
    keys: int = 0
    cost: float = 0.0

    def joined(self, other: "Load", shared: int, extends: bool = False) -> "Load":
        """With `other`, which has `shared` tokens in common and, if it `extends` a leaf, continues its chain."""
        shared = shared if self.units else 0
        return Load(
            self.units + other.units,
            self.tokens + other.tokens - shared,
            self.keys + other.keys - (shared if extends else 0),
            self.cost + other.cost - cost_of(shared),
        )

    def fits(self, budget: int) -> bool:
        return self.tokens <= budget and self.keys <= KEYS_PER_TOKEN * budget


def pack(
    units: Sequence[Unit], budget: int, ranks: int = 1, share: bool = True, enough: int | None = None
) -> list[list[Load]]:
    """Rounds of one micro-batch for each rank; a load may be empty. Only a lone unit may exceed `budget`.

    A micro-batch grows past `enough` only to share more.
    """
    if not units:
        return []
    identities = [unit[0].identity for unit in units]
    order = sorted(range(len(units)), key=lambda i: sort_key(identities[i])) if share else range(len(units))
    loads = [_unit_load(index, units[index], share) for index in order]
    leads = [identities[index] for index in order]
    shared = [common_prefix(a, b) if share else 0 for a, b in pairwise(leads)]
    root = min(shared, default=0)

    distinct = sum(load.tokens for load in loads) - sum(shared)
    count = ranks * ceil(distinct / budget / ranks)
    # Alone, a rank loses nothing by uneven micro-batches. Together, all wait for the largest.
    even_share = root + ceil(1.1 * (distinct - root) / count)
    subtrees = _subtrees(loads, leads, shared, root, budget if ranks == 1 else min(budget, even_share))

    if enough:
        budget = min(budget, max(enough, _ROOTS_A_PASS * root, *(load.tokens for load in subtrees)))
    oversized = [load for load in subtrees if not load.fits(budget)]
    rest = sorted((load for load in subtrees if load.fits(budget)), key=lambda load: -load.cost)
    count = ranks * ceil((len(oversized) + (sum(load.tokens - root for load in rest) / max(budget - root, 1))) / ranks)
    while (bins := _spread(rest, count - len(oversized), root, budget)) is None:
        count += ranks * ceil(count / ranks / 16 + 1e-9)
    ordered = sorted(oversized + bins, key=lambda load: -load.cost)
    rounds = [ordered[start : start + ranks] for start in range(0, len(ordered), ranks)]
    return [loads for loads in rounds if loads[0].units]


def cost_of(length: int) -> float:
    return length + length * length / ATTENTION_PARITY


def _unit_load(index: int, unit: Unit, share: bool) -> Load:
    lengths = [len(sample) for sample in unit]
    shared = [common_prefix(a.identity, b.identity) for a, b in pairwise(unit)] if share else []
    return Load(
        (index,), sum(lengths) - sum(shared), sum(lengths), sum(map(cost_of, lengths)) - sum(map(cost_of, shared))
    )


def _subtrees(loads: list[Load], leads: list[Tokens], shared: list[int], root: int, limit: int) -> list[Load]:
    """Joins neighbours, those that share most first, as long as they fit."""
    by_first = dict(enumerate(loads))
    first_of = {index: index for index in by_first}  # by each run's last member
    for gap in sorted(range(len(shared)), key=lambda gap: -shared[gap]):
        if shared[gap] == root:  # every micro-batch computes the root anyway
            break
        left, right = first_of[gap], by_first[gap + 1]
        joined = by_first[left].joined(right, shared[gap], extends=shared[gap] == len(leads[gap]))
        if joined.fits(limit):
            by_first[left] = joined
            del by_first[gap + 1]
            first_of[gap + len(right.units)] = left
    return list(by_first.values())


def _spread(loads: list[Load], count: int, root: int, budget: int) -> list[Load] | None:
    """Puts each load, largest first, in the cheapest of `count` bins that has room; None if one finds none."""
    bins = [(0.0, index, Load()) for index in range(count)]
    for load in loads:
        full = []
        while bins and not bins[0][2].joined(load, root).fits(budget):
            full.append(heapq.heappop(bins))
        if not bins:
            return None
        joined = bins[0][2].joined(load, root)
        heapq.heapreplace(bins, (joined.cost, bins[0][1], joined))
        for entry in full:
            heapq.heappush(bins, entry)
    return [load for _, _, load in bins]
