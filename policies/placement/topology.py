"""Selects the nodes for a gang so that it spans the fewest zones and racks."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from policies.placement.kernels import Floats, Ints

MAX_COMBINATIONS = 128  # of zones that are compared by their rack count; beyond it, the largest zones are taken


def select_fewest_domains(
    node_capacities: Ints, replica_count: int, levels: Sequence[Ints]
) -> tuple[tuple[int, ...], Ints]:
    """Return the number of domains used at each level, and `node_capacities` restricted to those domains.

    `node_capacities` has the replicas that fit on each node, at least `replica_count` in total. `levels` has each
    node's domain index, widest level first. A node without the label (0) is a separate domain.
    """
    domain_counts, nodes = _select_nodes(
        node_capacities, node_capacities.nonzero()[0], replica_count, levels, MAX_COMBINATIONS
    )
    selected = np.zeros_like(node_capacities)
    selected[nodes] = node_capacities[nodes]
    return domain_counts, selected


def _select_nodes(
    node_capacities: Ints, nodes: Ints, replica_count: int, levels: Sequence[Ints], max_combinations: int
) -> tuple[tuple[int, ...], Ints]:
    if not levels:
        return (), nodes
    labels = np.where(levels[0][nodes] > 0, levels[0][nodes], -1 - nodes)
    domains = np.unique(labels, return_inverse=True)[1]
    capacities = np.bincount(domains, node_capacities[nodes]).astype(float)
    choices = [_select_largest(capacities, replica_count)]
    domain_count = len(choices[0])
    if len(levels) > 1 and 1 < math.comb(len(capacities), domain_count) <= max_combinations:
        alternatives = map(list, combinations(range(len(capacities)), domain_count))
        choices += [choice for choice in alternatives if capacities[choice].sum() >= replica_count]
    results = (
        _select_nodes(
            node_capacities,
            nodes[np.isin(domains, choice)],
            replica_count,
            levels[1:],
            max_combinations // len(choices),
        )
        for choice in choices
    )
    narrower_counts, nodes = min(results, key=lambda result: result[0])
    return (domain_count, *narrower_counts), nodes


def _select_largest(capacities: Floats, replica_count: int) -> list[int]:
    """Return the fewest domains whose `capacities` total at least `replica_count`.

    The largest domains are selected first, then the best fit for the remainder.
    """
    order = np.argsort(-capacities, kind="stable")
    full_count = int(capacities[order].cumsum().searchsorted(replica_count))
    remainder, others = replica_count - capacities[order[:full_count]].sum(), order[full_count:]
    last = others[np.where(capacities[others] >= remainder, capacities[others], np.inf).argmin()]
    return [*order[:full_count].tolist(), int(last)]
