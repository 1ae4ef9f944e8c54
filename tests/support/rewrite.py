"""Small models, and ways to tell whether a model changed."""

import torch
from tiny_models import randomize
from torch import nn

WIDTH = 16


class Block(nn.Module):
    def __init__(self, norm=nn.LayerNorm, bias=True, scaled=False, dropout=0.0):
        super().__init__()
        self.norm = norm(WIDTH)
        self.up, self.gate = nn.Linear(WIDTH, 24, bias), nn.Linear(WIDTH, 24, bias)
        self.down, self.drop = nn.Linear(24, WIDTH, bias), nn.Dropout(dropout)
        self.scale = nn.Parameter(torch.ones(WIDTH)) if scaled else None

    def forward(self, x):
        h = self.norm(x)
        branch = self.drop(self.down(self.up(h) * self.gate(h).sigmoid()))
        return x + (branch if self.scale is None else branch * self.scale)


class PreLN(nn.Module):
    def __init__(self, norm=nn.LayerNorm, tied=False, **options):
        super().__init__()
        self.embedding = nn.Embedding(50, WIDTH)
        self.blocks = nn.ModuleList(Block(norm, **options) for _ in range(3))
        self.norm, self.head = norm(WIDTH), nn.Linear(WIDTH, 50)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids=None, inputs_embeds=None):
        x = self.embedding(ids) if inputs_embeds is None else inputs_embeds
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Wired(nn.Module):
    """Some modules, and a function that says how they are connected."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.wiring(self, x)


def ready(model):
    return randomize(model).eval()


def ids(*shape):
    return torch.randint(50, shape or (2, 5))


def snapshot(model):
    """Everything about a model that a rewrite could change, in a form that ``==`` compares."""
    return [
        (
            name,
            id(module),
            type(module),
            module.training,
            sorted(vars(module)),
            list(module._forward_hooks),
            list(module._forward_pre_hooks),
            [
                (key, id(p), p.dtype, p.tolist())
                for key, p in module.named_parameters(recurse=False)
            ],
            [(key, buffer.tolist()) for key, buffer in module.named_buffers(recurse=False)],
        )
        for name, module in model.named_modules()
    ]
