"""The order in which to run diverged lanes."""

from __future__ import annotations


def convergence_order(successors: list[list[int]]) -> list[int]:
    """Rank the nodes of a flow graph so that joins follow their branches, and loop exits their loops.

    Running the lanes of lowest rank first then makes the others wait where the hardware reconverges.
    """
    _, back_edges = _search(successors)
    predecessors: list[list[int]] = [[] for _ in successors]
    for node, following in enumerate(successors):
        for successor in following:
            predecessors[successor].append(node)
    bodies: dict[int, set[int]] = {}
    for latch, header in back_edges:
        body, pending = bodies.setdefault(header, {header}), [latch]
        while pending:
            if (node := pending.pop()) not in body:
                body.add(node)
                pending += predecessors[node]
    loops: list[set[int]] = [set() for _ in successors]
    for header, body in bodies.items():
        for node in body:
            loops[node].add(header)
    # What a depth-first search visits first comes last in reverse postorder, so leave loops first.
    postorder, _ = _search(
        [
            [other for _, other in sorted((len(loops[node] & loops[other]), other) for other in following)]
            for node, following in enumerate(successors)
        ]
    )
    order = [0] * len(successors)
    for rank, node in enumerate(reversed(postorder)):
        order[node] = rank
    return order


def _search(successors: list[list[int]]) -> tuple[list[int], list[tuple[int, int]]]:
    """Depth-first from node 0: the postorder, and the edges that close loops."""
    postorder, back_edges = [], []
    seen, open_nodes = {0}, {0}
    stack = [(0, iter(successors[0]))]
    while stack:
        node, remaining = stack[-1]
        successor = next(remaining, None)
        if successor is None:
            stack.pop()
            open_nodes.remove(node)
            postorder.append(node)
        elif successor in open_nodes:
            back_edges.append((node, successor))
        elif successor not in seen:
            seen.add(successor)
            open_nodes.add(successor)
            stack.append((successor, iter(successors[successor])))
    return postorder, back_edges
