"""Where the next candidate comes from: chance, or a tournament and mutation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from normkit.lab.evonorm_search.settings import SearchSettings
from normkit.nn.vision.evonorm_graph import OPERATIONS, SOURCES, Graph, Node, arity


@dataclass(frozen=True)
class Candidate:
    """A graph, and its accuracy in each anchor or why it was ``rejected``."""

    graph: Graph
    parent: int | None = None
    fitness: tuple[float, ...] = ()
    rejected: str = ""


def random_graph(settings: SearchSettings, random: Random) -> Graph:
    return Graph(tuple(_random_node(n, settings, random) for n in range(settings.nodes)))


def mutate(graph: Graph, settings: SearchSettings, random: Random) -> Graph:
    """Draw one node afresh. One that does not lead to the output may do so in a later child."""
    nodes, number = list(graph.nodes), random.randrange(len(graph.nodes))
    nodes[number] = _random_node(number, settings, random)
    return Graph(tuple(nodes))


def _random_node(number: int, settings: SearchSettings, random: Random) -> Node:
    allowed = [o for o in OPERATIONS if settings.batch_statistics or not o.endswith("_nhw")]
    operation = random.choice(allowed)
    inputs = (random.randrange(len(SOURCES) + number) for _ in range(arity(operation)))
    return Node(operation, tuple(inputs))


def pareto_front(fitnesses: Sequence[Sequence[float]]) -> list[int]:
    """Return the places of those that no other equals in every anchor and beats in one."""

    def dominates(one: Sequence[float], other: Sequence[float]) -> bool:
        return one != other and all(a >= b for a, b in zip(one, other, strict=True))

    return [i for i, own in enumerate(fitnesses) if not any(dominates(f, own) for f in fitnesses)]


def propose(history: Sequence[Candidate], settings: SearchSettings) -> Candidate:
    """Return the next candidate. Only the seed and the history decide it, so a search resumes."""
    random = Random(f"{settings.seed} {len(history)}")
    survivors = [number for number, candidate in enumerate(history) if not candidate.rejected]
    if len(survivors) < settings.random_start or random.random() < settings.fresh_share:
        return Candidate(random_graph(settings, random))
    latest = survivors[-settings.window :]
    entrants = random.sample(latest, max(1, math.ceil(settings.tournament_share * len(latest))))
    parent = entrants[random.choice(pareto_front([history[n].fitness for n in entrants]))]
    graph = history[parent].graph
    for _ in range(settings.mutations):
        graph = mutate(graph, settings, random)
    return Candidate(graph, parent)
