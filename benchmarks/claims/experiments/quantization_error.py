"""NSNQuant and QuEST against plain rounding at equal bits, on GPT-2's keys, values and weights.

An error is squared and relative, for each head or matrix, and then averaged. "Attention" is that of
a head's output when both its keys and its values are quantized. A seed picks the passage of
text, and the rows of the weights.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from normkit.quantization import nsn_quantize, quest_quantize
from normkit.report.terminal import Progress
from normkit.tables.text import read_text

from .. import data
from ..experiment import Findings

MODEL, TOKENS, HEAD, WEIGHT_ROWS = "openai-community/gpt2", 512, 64, 128
Quantizer = Callable[[Tensor], Tensor]


def plain(x: Tensor, bits: int, *, offset: bool, search: bool) -> Tensor:
    """Round each row to a uniform grid over its range, or over the best of 17 ranges."""
    steps = 2**bits - 1

    def rounded(middle: Tensor | float, reach: Tensor) -> Tensor:
        low, step = middle - reach, (2 * reach / steps).clamp_min(1e-30)
        return (x - low).div_(step).round_().clamp_(0, steps).mul_(step).add_(low)

    if offset:
        least, most = x.aminmax(dim=-1, keepdim=True)
        best, mean = rounded((least + most) / 2, (most - least) / 2), x.mean(-1, keepdim=True)
    else:
        best, mean = rounded(0.0, x.abs().amax(-1, keepdim=True)), 0.0
    spread = (x - mean).square().mean(-1, keepdim=True).sqrt()
    for factor in torch.logspace(-1, 2, 16, base=2) if search else ():
        other = rounded(mean, factor * spread)
        errors = [torch.linalg.vector_norm(y - x, dim=-1, keepdim=True) for y in (other, best)]
        best = other.where(errors[0] < errors[1], best)
    return best


def grouped(x: Tensor, bits: int, *, axis: int, search: bool) -> Tensor:
    groups = x.transpose(axis, -1).unflatten(-1, (-1, 32)).contiguous()
    return plain(groups, bits, offset=True, search=search).flatten(-2).transpose(axis, -1)


def nsn(x: Tensor, bits: int, **options: int) -> Tensor:
    """A weight is cut into slices as wide as a head, whose rows stand for tokens."""
    slices = x.unflatten(-1, (-1, HEAD)).transpose(-2, -3)
    return nsn_quantize(slices, bits, **options).dequantize().transpose(-2, -3).flatten(-2)


def quest(x: Tensor, bits: int) -> Tensor:
    return quest_quantize(x, bits, block_size=min(128, x.size(-1)))


def nsn_rows() -> Iterator[tuple[str, float, Quantizer]]:
    """Two 16-bit numbers for 32 values add one bit, as NSNQuant's do in chunks of 32."""
    for bits in (1, 2):
        for axis, name in ((-1, "token"), (-2, "channel")):
            for search in (False, True):
                label = f"Plain, within a {name}, {'best' if search else 'full'} range"
                yield label, bits + 1, partial(grouped, bits=bits, axis=axis, search=search)
        yield "NSNQuant, chunks of 32", bits + 1, partial(nsn, bits=bits, chunk_size=32)
        yield "NSNQuant", bits + 0.75, partial(nsn, bits=bits)
        yield "NSNQuant, biased", bits + 0.75, partial(nsn, bits=bits, unbiased=False)


def quest_rows() -> Iterator[tuple[str, float, Quantizer]]:
    """Each also has one scale a row."""
    for bits in (1, 2, 4):
        yield "Plain, full range", bits, partial(plain, bits=bits, offset=False, search=False)
        yield "Plain, best range", bits, partial(plain, bits=bits, offset=False, search=True)
        yield "QuEST", bits, partial(quest, bits=bits)


def tensors_of(text: str, seed: int) -> tuple[list[Tensor], list[Tensor]]:
    """Return each block's stacked queries, keys and values, and rows of every weight matrix."""
    from transformers import AutoModel, AutoTokenizer

    model, blocks = AutoModel.from_pretrained(MODEL), []
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda _, __, output: blocks.append(output[0]))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    passage = text[seed * 20 * TOKENS :][: 20 * TOKENS]
    model(tokenizer(passage, return_tensors="pt", verbose=False).input_ids[:, :TOKENS])
    matrices = [values.T for values in model.h.parameters() if values.dim() == 2]
    return (
        [block.view(TOKENS, 3, -1, HEAD).permute(1, 2, 0, 3).contiguous() for block in blocks],
        [matrix.roll(-seed, 0)[:: len(matrix) // WEIGHT_ROWS].contiguous() for matrix in matrices],
    )


def error(actual: Tensor, expected: Tensor) -> float:
    squares = [x.square().sum((-1, -2)) for x in (actual - expected, expected)]
    return (squares[0] / squares[1]).mean().item()


def attend(*heads: Tensor) -> Tensor:
    return scaled_dot_product_attention(*(x[None] for x in heads), is_causal=True)


def errors(quantize: Quantizer, blocks: list[Tensor], weights: list[Tensor]) -> dict[str, float]:
    rows = []
    for queries, keys, values in blocks:
        pairs = (quantize(keys), quantize(values)), (keys, values)
        outputs = [attend(queries, *pair) for pair in pairs]
        rows.append([*map(error, *pairs), error(*outputs)])
    of_weights = statistics.fmean(error(quantize(weight), weight) for weight in weights)
    of_keys, of_values, of_attention = torch.tensor(rows).mean(0).tolist()
    return {"keys": of_keys, "values": of_values, "attention": of_attention, "weights": of_weights}


@torch.no_grad()
def quantization_error(folder: Path, seeds: int) -> Findings:
    findings, rows = Findings(), [*nsn_rows(), *quest_rows()]
    text = read_text(data.files(folder, data.TEXT)[-1], limit=1 << 30)
    with Progress(seeds * len(rows), visible=True) as bar:
        for seed in range(seeds):
            blocks, weights = tensors_of(text, seed)
            for done, (label, bits, quantize) in enumerate(rows, seed * len(rows)):
                bar.update(done, label)
                findings.add(f"{label}, {bits:g} bits", errors(quantize, blocks, weights))
    return findings
