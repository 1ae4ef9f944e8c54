"""Questions to a recorded graph: what a tensor carries on, and what lies between two tensors."""

import re
from collections.abc import Iterator, Mapping

from normkit._model.trace.graph import Graph, Node, Ref, Value

_LAYERS = re.compile(r"mm$|^convolution|(^|_)(linear|attention|embedding|rnn|lstm|gru)(_|$)")


def is_layer(node: Node) -> bool:
    """Whether a node mixes channels or positions, as a matrix product does."""
    return bool(_LAYERS.search(node.op))


def operands(node: Node) -> list[Ref]:
    """Return the tensors that a node reads, parameters aside."""
    flat = (
        item
        for argument in node.args.values()
        for item in (argument if isinstance(argument, list) else [argument])
    )
    return [ref for ref in flat if isinstance(ref, Ref) and ref.value.parameter is None]


class Flow:
    """One pass's graph, with the model's inputs traced through it.

    Attributes:
        skips: For each residual sum found so far, the operand that the stream came by.
    """

    def __init__(self, graph: Graph, inputs: Mapping[str, Ref]) -> None:
        self.graph = graph
        self.skips: dict[Node, Ref] = {}
        self._origins = {ref.value: frozenset([name]) for name, ref in inputs.items()}
        self._processed: set[Value] = set()  # some layer lies upstream
        for node in graph.nodes:
            sources = [ref.value for ref in operands(node)]
            origins = frozenset[str]().union(*map(self.origins, sources))
            processed = is_layer(node) or not self._processed.isdisjoint(sources)
            for output in node.outputs:
                self._origins[output.value] = origins
                if processed:
                    self._processed.add(output.value)

    def origins(self, value: Value) -> frozenset[str]:
        """Return the names of the model's inputs that a value depends on."""
        return self._origins.get(value, frozenset())

    def carrier(self, node: Node) -> Ref | None:
        """Return the operand whose signal a node passes on, if one stands out.

        That is the input of a norm, an activation, a dropout or a linear layer, and not their
        masks, gates and statistics, which are smaller or have been through no layer.
        """
        if node in self.skips:
            return self.skips[node]
        if node.op == "convolution":
            return node.args["input"]
        refs = operands(node)
        refs = [ref for ref in refs if ref.value in self._processed] or refs
        refs = [ref for ref in refs if self.origins(ref.value)] or refs
        largest = max((ref.value.elements for ref in refs), default=0)
        by_value = {ref.value: ref for ref in refs if ref.value.elements == largest}
        return next(iter(by_value.values())) if len(by_value) == 1 else None

    def upstream(self, ref: Ref) -> Iterator[Node]:
        """Yield the nodes that carried a tensor here, the latest first."""
        source: Ref | None = ref
        while source and (node := source.value.producer):
            yield node
            source = self.carrier(node)

    def since_last_layer(self, ref: Ref) -> list[Node]:
        """Return those of :meth:`upstream` after the last layer, back to any residual sum."""
        nodes = []
        for node in self.upstream(ref):
            if is_layer(node):
                break
            nodes.append(node)
            if node in self.skips:
                break
        return nodes

    def between(self, start: Value, end: Value) -> list[Node]:
        """Return the nodes on the paths from one value to another, in order."""
        earliest = start.producer.index if start.producer else -1
        ancestors, pending = set[Node](), [end]
        while pending:
            node = pending.pop().producer
            if node and node.index > earliest and node not in ancestors:
                ancestors.add(node)
                pending += [ref.value for ref in operands(node)]
        reached, nodes = {start}, []
        for node in sorted(ancestors, key=lambda node: node.index):
            if any(ref.value in reached for ref in operands(node)):
                reached.update(output.value for output in node.outputs)
                nodes.append(node)
        return nodes

    def next_layers(self, value: Value) -> Iterator[tuple[Node, Ref]]:
        """Yield the first layer on each path from a value, and the operand by which it arrives."""
        seen, pending = {value}, [value]
        while pending:
            for node, ref in pending.pop().consumers:
                if is_layer(node):
                    yield node, ref
                elif node not in self.skips:
                    fresh = {output.value for output in node.outputs} - seen
                    seen |= fresh
                    pending += fresh
