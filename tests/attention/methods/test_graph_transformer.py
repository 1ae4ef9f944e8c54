"""The graph layer against dense matrices and torch's own norms."""

import pytest
import torch
from support import assert_near, randomized
from support.attention import with_gradients
from torch.nn import functional as F

from normkit import NormkitError
from normkit.attention import GraphTransformerLayer


def updated(update, norm, x, y):
    def normalize(layer, x):
        if norm == "layer":
            return F.layer_norm(x, [8], layer.weight, layer.bias)
        return F.batch_norm(x, None, None, layer.weight, layer.bias, training=True)

    h = normalize(update.attention_norm, x + update.output(y.flatten(1)))
    return normalize(update.mlp_norm, h + update.mlp[3](update.mlp[0](h).relu()))


@pytest.mark.parametrize("norm", ["batch", "layer"])
@pytest.mark.parametrize("edge_features", [False, True])
def test_equals_dense_attention_over_the_adjacency_matrix(norm, edge_features):
    layer = randomized(GraphTransformerLayer(8, 2, edge_features, norm)).double()
    adjacent = torch.rand(7, 7) < 0.5  # targets by sources
    adjacent[2] = False
    x = (3 * torch.randn(7, 8, dtype=torch.float64)).requires_grad_()
    edges = torch.randn(7, 7, 8, dtype=torch.float64)

    q, k, v = layer.qkv(x).view(7, 3, 2, 4).unbind(1)
    scores = q[:, None] * k[None] / 2
    if edge_features:
        scores = scores * layer.edge_projection(edges).view(7, 7, 2, 4)
    assert scores.sum(-1)[adjacent].abs().max() > 5
    weights = scores.sum(-1, True).clamp(-5, 5).exp() * adjacent[..., None, None]
    expected = updated(layer.nodes, norm, x, (weights * v).sum(1) / (weights.sum(1) + 1e-6))

    actual = layer(x, adjacent.nonzero().T.flip(0), edges[adjacent] if edge_features else None)
    if edge_features:
        actual = torch.cat(actual)
        expected = torch.cat(
            [expected, updated(layer.edges, norm, edges[adjacent], scores[adjacent])]
        )
    leaves = [x, layer.qkv.weight]
    assert_near(with_gradients(actual, leaves), with_gradients(expected, leaves))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([torch.tensor([[0, 1], [1, 2], [2, 0]])], "Transpose"),
        ([torch.tensor([[1], [3]])], "from 0 to 2"),
        ([torch.tensor([[1], [2]]), torch.ones(1, 8)], "edge_features=True"),
    ],
)
def test_mistakes_name_their_fix(arguments, message):
    with pytest.raises(NormkitError, match=message):
        GraphTransformerLayer(8, 2)(torch.ones(3, 8), *arguments)
