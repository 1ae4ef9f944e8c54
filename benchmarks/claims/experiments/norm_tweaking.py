"""What Norm Tweaking does to the perplexity of a language model whose weights are rounded.

The first half of the validation text calibrates, and its second half chooses the rate. The test
text is scored at that rate only. A seed orders the windows that calibrate.
"""

import copy
import functools
import math
from pathlib import Path

import torch
from torch import Tensor, nn

import normkit
from normkit.tables.text import read_text

from .. import data
from ..experiment import Findings
from ..tuning import add_tuned

CONTEXT = 128


@torch.no_grad()
def round_weights(module: nn.Module, bits: int) -> None:
    """Round to the nearest of ``2 ** bits`` even levels over each output channel's range."""
    from transformers.pytorch_utils import Conv1D

    for layer in module.modules():
        if isinstance(layer, nn.Linear | Conv1D):
            low, high = layer.weight.aminmax(dim=int(isinstance(layer, nn.Linear)), keepdim=True)
            step = (high - low) / (2**bits - 1)
            lowest = (low / step).round()  # so that zero is a level
            levels = (layer.weight / step).round().clamp(lowest, lowest + 2**bits - 1)
            layer.weight.copy_(levels * step)


def windows(tokens: Tensor, count: int) -> Tensor:
    """Return ``count`` windows, evenly spread over the text."""
    every = tokens.unfold(0, CONTEXT, CONTEXT)
    return every[torch.arange(count) * len(every) // count]


@torch.no_grad()
def loss(model: nn.Module, text: Tensor) -> float:
    return torch.stack([model(each, labels=each).loss for each in text.split(1)]).mean().item()


def norm_tweaking(
    folder: Path, seeds: int, *, model: str, bits: int, counts: list[int], start: float
) -> Findings:
    """``counts`` are those of the windows that calibrate, choose the rate, and are scored."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    original = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    texts = (read_text(p, limit=1 << 26) for p in data.files(folder, data.TEXT))
    valid, test = (torch.tensor(tokenizer(text, verbose=False).input_ids) for text in texts)
    calibration, choice, test = map(windows, (*valid.chunk(2), test), counts)
    quantize = functools.partial(round_weights, bits=bits)

    def tweaked(rate: float, seed: int) -> nn.Module:
        order = torch.randperm(len(calibration), generator=torch.Generator().manual_seed(seed))
        rounded = copy.deepcopy(original)
        normkit.adapt.tweak_norms(rounded, quantize, list(calibration[order].split(1)), lr=rate)
        return rounded

    def measure(scored: nn.Module) -> dict[str, float]:
        nats = loss(scored, test)
        return {"loss": nats, "perplexity": math.exp(nats)}

    findings = Findings()
    add_tuned(
        findings,
        "Tweaked",
        train=tweaked,
        development_loss=functools.partial(loss, text=choice),
        measure=measure,
        start=start,
        seeds=seeds,
    )
    untouched = {"Float": measure(original)}
    quantize(original.transformer.h)
    untouched["Rounded"] = measure(original)
    for row, figures in [*untouched.items()] * seeds:  # neither depends on the seed
        findings.add(row, figures)
    return findings
