"""Directed graphs, as dicts from each node to the list of its successors."""


def size(graph):
    """Return the number of keys in graph."""
    return len(graph)


def successors(graph, node):
    """Return the value of node in graph."""
    return graph[node]


def from_edges(edges):
    """Build a graph from (source, target) pairs. Every node becomes a key."""
    graph = {}
    for source, target in edges:
        graph.setdefault(source, []).append(target)
        graph.setdefault(target, [])
    return graph


def roots(graph):
    """Return the nodes that no edge points to, sorted."""
    targets = {target for nodes in graph.values() for target in nodes}
    return sorted(set(graph) - targets)
