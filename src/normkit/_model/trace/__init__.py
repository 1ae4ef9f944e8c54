"""Recording a forward pass as a graph, and what its operations do to channels."""
