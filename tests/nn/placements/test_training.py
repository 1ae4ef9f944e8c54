"""What the papers claim of depth, and the placements that act between optimizer steps."""

import copy
import io
import itertools

import pytest
import torch
from support import assert_near
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import normkit
from normkit.lab import GPT
from normkit.lab.models.design import MLP
from normkit.nn import placement
from normkit.weights import TargetVariance

PLACEMENTS = [method.name for method in normkit.methods("placement")]


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def train(model, optimizer, steps, planned=None):
    tokens = torch.tensor([list(b"the norm goes here, or there")])
    with normkit.attach(model, optimizer, steps=planned or steps) as attached:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = loss_of(model, tokens)
            (loss + attached.auxiliary_loss()).backward()
            optimizer.step()
            yield loss.item()


def adam(model):
    return torch.optim.AdamW(normkit.param_groups(model, 0.1), lr=0.02)


class Attend(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(64, 2, batch_first=True)

    def forward(self, x, memory=None):
        source = x if memory is None else memory
        return super().forward(x, source, source, need_weights=False)[0]


def stack_of(name, blocks, dim=64):
    """A stack under Xavier's start, with uniform attention."""
    stack, layers = placement(name, dim, blocks=blocks), []
    for number in range(1, blocks + 1):
        attention, mlp = normkit.attention.MultiHeadAttention(dim, 2), MLP(dim)
        for linear in (attention.output, mlp.hidden, mlp.output):
            nn.init.xavier_normal_(linear.weight)
        nn.init.zeros_(attention.qkv.weight)
        nn.init.xavier_normal_(attention.value_and_output()[0])
        layers.append(stack.block(attention, mlp, number))
    return nn.Sequential(*layers, stack.final_norm())


def test_post_ln_has_its_largest_gradients_near_the_output_and_pre_ln_does_not():
    """The paper's setting: the decoder of a translation model, under Xavier's start."""

    def xavier(module):
        for weight in module.parameters():
            if weight.dim() == 2:
                nn.init.xavier_uniform_(weight)
        return module

    def gradient_sizes(name):
        torch.manual_seed(0)
        stack, x, memory = placement(name, 64, blocks=24), *torch.randn(2, 8, 16, 64)
        for number in range(1, 7):
            memory = stack.block(xavier(Attend()), xavier(MLP(64)), number)(memory)
        memory, mlps = stack.final_norm()(memory), [xavier(MLP(64)) for _ in range(24)]
        for number, mlp in enumerate(mlps, 1):
            x = stack.wrap(xavier(Attend()), number, "attention")(x)
            x = stack.wrap(xavier(Attend()), number, "cross_attention")(x, memory)
            x = stack.wrap(mlp, number)(x)
        logits = nn.Linear(64, 50)(stack.final_norm()(x))
        F.cross_entropy(logits.flatten(0, 1), torch.randint(50, (128,))).backward()
        return torch.stack([mlp.output.weight.grad.norm() for mlp in mlps])

    post, pre = gradient_sizes("post"), gradient_sizes("pre")
    assert post[-3:].mean() > 3 * post[:3].mean()
    assert pre[-3:].mean() < pre[:3].mean()
    assert post[-1] > 2 * pre[-1]


def test_layernorm_scaling_cuts_the_growth_of_variance():
    def growth(name):
        torch.manual_seed(0)
        model, x = stack_of(name, 32), torch.randn(8, 16, 64)
        return (model[:32](x).var() / model[:4](x).var()).item()

    assert growth("pre") > 8
    assert growth("lns") < 3


def test_ngpt_stays_on_the_sphere_through_training():
    model, streams = GPT(placement="ngpt", blocks=2, width=32), []
    for module in model.modules():
        if isinstance(module, normkit.nn.Residual):
            module.register_forward_hook(lambda _, __, y: streams.append(y.detach()))
    matrices = {k: v for k, v in model.named_parameters() if "scale" not in k and v.dim() == 2}
    start, optimizer, losses = copy.deepcopy(matrices), adam(model), []
    assert len(matrices) == 10
    assert not any(group["weight_decay"] for group in optimizer.param_groups)
    for loss in train(model, optimizer, 20):
        losses.append(loss)
        lengths = [w.norm(dim=0 if "output" in k else 1) for k, w in matrices.items()]
        for length in (*lengths, *(stream.norm(dim=-1) for stream in streams[-4:])):
            assert_near(length, torch.ones_like(length))
    assert losses[-1] < losses[0] - 1
    assert all((matrices[key] - start[key]).abs().max() > 0.05 for key in matrices)


@pytest.mark.slow
@pytest.mark.parametrize("name", PLACEMENTS)
def test_every_placement_learns_and_resumes_exactly(name):
    def build(seed):
        variant = "tvr:interval=3:threshold=1" if name == "tvr" else name
        model = GPT(placement=variant, blocks=2, width=16, seed=seed)
        return model, adam(model)

    (model, optimizer), (resumed, its_optimizer) = build(0), build(1)
    first = list(train(model, optimizer, 4, planned=150))
    resumed.load_state_dict(model.state_dict())
    its_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    rest = list(train(model, optimizer, 6, planned=150))
    assert rest == list(train(resumed, its_optimizer, 6, planned=150))
    assert rest[-1] < first[0] - 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", PLACEMENTS)
def test_every_placement_is_causal_and_behaves_like_a_module(name):
    model, tokens = GPT(placement=name, blocks=2, width=16).eval(), torch.randint(256, (2, 12))
    expected = model(tokens)
    changed = torch.cat([tokens[:, :7], 255 - tokens[:, 7:]], 1)
    assert_near(model(changed)[:, :7], expected[:, :7])
    torch.save(model, io.BytesIO())
    assert torch.equal(copy.deepcopy(model)(tokens), expected)
    assert_near(torch.compile(model, fullgraph=True, backend="eager")(tokens), expected)
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(model(tokens).float(), expected, 0.05)
    assert_near(model.bfloat16()(tokens).float(), expected, 0.05)
    with torch.device("meta"):
        assert all(parameter.is_meta for parameter in GPT(placement=name, blocks=1).parameters())


def test_bhyts_constant_is_renewed_every_fiftieth_of_the_run():
    model = GPT(placement="bhyt_block", blocks=1, width=16)
    block = model.blocks[0]
    values = [block.coupling.item() for _ in train(model, adam(model), 7, planned=150)]
    assert [a != b for a, b in itertools.pairwise(values)] == [0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize("zero_bias", [False, True])
def test_target_variance_only_shrinks_and_only_on_time(zero_bias):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    for layer, deviation in zip(model, (0.1, 0.022, 0.1), strict=True):
        nn.init.normal_(layer.weight, 0.3, deviation)
    model.rescaling = TargetVariance(model[:2], interval=2, zero_bias=zero_bias)
    model = copy.deepcopy(model)
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters())
    normkit.attach(model, optimizer)
    optimizer.step()
    assert torch.equal(model[0].weight, before["0.weight"])
    optimizer.step()
    old = before["0.weight"].double().numpy()
    expected = (old - old.mean()) * 0.02 / old.std(ddof=1) + old.mean()
    assert_near(model[0].weight, torch.from_numpy(expected))
    moved = {key for key, value in model.state_dict().items() if not value.equal(before[key])}
    assert moved == {"0.weight", "rescaling.steps", *["0.bias"] * zero_bias}


def test_reluformers_regularizer_reaches_the_loss():
    layer = normkit.create("relu", 16, num_heads=2, regularizer=0.5)
    attached, x = normkit.attach(layer, adam(layer)), torch.randn(2, 6, 16)
    layer(x)
    copy.deepcopy(layer)
    heads = [part.transpose(1, 2) for part in layer.project(x, None)]
    expected = normkit.attention.relu_attention(*heads, return_regularizer=True)[1]
    assert_near(attached.auxiliary_loss(), 0.5 * expected)
    assert attached.auxiliary_loss() == 0


def test_an_auxiliary_loss_refuses_reentrant_checkpointing():
    layer, x = normkit.create("relu", 8, regularizer=1.0), torch.randn(1, 4, 8, requires_grad=True)
    removed = nn.Sequential(nn.LayerNorm(8))
    normkit.adapt.replace_gradually(removed, "frozennorm", x, steps=2)
    for model in (layer, removed):
        attached = normkit.attach(model, adam(model))
        checkpoint(model, x, use_reentrant=False)
        assert attached.auxiliary_loss().requires_grad
        with pytest.raises(normkit.NormkitError, match="use_reentrant=False"):
            checkpoint(model, x, use_reentrant=True)


def test_two_optimizers_move_a_schedule_once_and_norms_are_not_rescaled():
    model = nn.Sequential(nn.Embedding(8, 8), nn.LayerNorm((4, 8)), nn.Linear(8, 8))
    model.rescaling = TargetVariance(model[:], target=0.001, interval=1)
    before, optimizers = copy.deepcopy(model.state_dict()), [adam(model), adam(model)]
    for optimizer in optimizers:
        normkit.attach(model, optimizer)
    for optimizer in optimizers:
        optimizer.step()
    moved = {key for key, value in model.state_dict().items() if not value.equal(before[key])}
    assert (moved, model.rescaling.steps) == ({"2.weight", "rescaling.steps"}, 1)


def test_ngpt_warns_when_it_trains_unattached():
    model, tokens = GPT(placement="ngpt", blocks=1), torch.randint(256, (1, 4))
    model(tokens)
    with pytest.warns(UserWarning, match="normkit.attach"):
        model(tokens)
