"""Searches of a graph given as a dict from each node to its successors."""

from collections import deque

from .build import roots


def distances(graph, start):
    """Return the fewest edges from start to each node that it reaches."""
    found, queue = {start: 0}, deque([start])
    while queue:
        node = queue.popleft()
        for successor in graph[node]:
            if successor not in found:
                found[successor] = found[node] + 1
                queue.append(successor)
    return found


def reaches(graph, start, goal):
    """Return whether a path leads from start to goal."""
    return goal in distances(graph, start)


def layers(graph):
    """Remove all roots again and again, and return each round's sorted list. Return None if there is a cycle."""
    rounds = []
    while graph:
        free = roots(graph)
        if not free:
            return None
        rounds.append(free)
        graph = {node: graph[node] for node in graph if node not in free}
    return rounds
