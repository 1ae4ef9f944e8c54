"""Norm Tweaking: a quantized model's norms make up for some of the rounding."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._model.batches import batches, real_rows
from normkit._model.detect.sites import Site, find, within
from normkit._model.inputs import Example, tensors_in, undisturbed
from normkit._model.select import Globs, Where, matching, select
from normkit._options import check_float, check_int
from normkit.adapt.blocks import Feed, in_call_order, repeated_blocks
from normkit.adapt.choosing import nothing_to_adapt, sift
from normkit.adapt.freeze import norm_parameters, untrainable
from normkit.catalog import register
from normkit.errors import RewriteError
from normkit.functional.statistics import upcast
from normkit.quantization.quantizer import Quantizer, check_quantizer, run_quantizer
from normkit.report.terminal import Progress
from normkit.rewrite.changes import Changes, transaction


@register(
    "tweak_norms",
    family="quantization",
    paper="arXiv:2309.02784",
    checked_against="a plain loop over a small model",
)
def tweak_norms(
    model: nn.Module,
    quantize: Quantizer,
    data: Any,
    *,
    lr: float = 1e-5,
    lr_growth: float = 5.0,
    epochs: int = 1,
    blocks: Globs | None = None,
    where: Where = None,
    progress: bool = True,
) -> Changes:
    """Quantize a model block by block, and train each block's norms to undo the drift.

    On the output of the quantized blocks before it, a block's norms take one Adam step a batch on
    ``mean(|μ_float - μ| + |σ²_float - σ²|)``: each channel's mean and variance in the block's
    output, over real tokens. From Li et al. (2023), "Norm Tweaking", arXiv 2309.02784. It follows
    the abstract and a third party's account of the schedule, and is checked against a plain loop
    over a small model. The paper calibrates on text that the float model generates.

    Args:
        model: A float model. Layers outside its blocks are not quantized.
        quantize: Called with each block, to change it in place. Gradients must pass through the
            result. If it has a parameter ``inputs``, that gets the block's calls, as pairs of
            arguments and keyword arguments. ``undo()`` reverses its work too.
        data: Batches, as for :func:`adabn`. They are held in memory, with one block's inputs.
        lr: The first block's rate. Choose it on held-out data.
        lr_growth: Block ``i`` of ``L`` has the rate ``lr * (1 + lr_growth * i / L)``.
        epochs: Passes over the data, for each block.
        blocks: Globs over names. By default the repeated modules that hold norms.
        where: Which norms to train, as for :func:`normkit.swap`.
        progress: Show the progress of long work on standard error.

    Example:
        >>> def quantize(block):
        ...     block[1].weight.copy_((block[1].weight * 8).round() / 8)
        >>> model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in "ab"))
        >>> tweak_norms(model, quantize, torch.randn(4, 32, 8).unbind(), lr=1e-3).changed
        ['0.0', '1.0']
    """
    check_quantizer(quantize)
    lr, lr_growth = check_float("lr", lr, above=0), check_float("lr_growth", lr_growth, at_least=0)
    epochs = check_int("epochs", epochs)
    first, examples = batches(model, data)
    found = find(model, first)
    sites, skipped = sift(select(model, found, where), untrainable, "norm with parameters to train")
    names = repeated_blocks(model, found) if blocks is None else matching(model, blocks, "blocks")
    names = list(dict.fromkeys([*in_call_order(model, names, first), *names]))
    feeds = [Feed(model, example) for example in examples]

    with transaction(model) as (changes, journal), Progress(len(names), visible=progress) as bar:
        for index, name in enumerate(names):
            bar.update(index, f"Tweaking {name}")
            block = model.get_submodule(name)
            own = [site for site in sites if within(site.name, name)]
            calls = {feed: call for feed in feeds if (call := feed.call(names[index:]))}
            lessons = [
                _Lesson.of(block, call, own, feed.padding)
                for feed, call in (calls.items() if own else ())
            ]
            inputs = [(call.args, call.kwargs) for call in calls.values()]
            run_quantizer(journal, block, quantize, inputs=inputs)
            if lessons:
                # By name, as the quantizer may have replaced a norm.
                paths = (f"{site.name}.{key}" for site in own for key in norm_parameters(site))
                keys = [path.removeprefix(name).lstrip(".") for path in paths]
                rate = lr * (1 + lr_growth * index / len(names))
                loss = _train(name, block, keys, lessons * epochs, rate)
                for site in own:
                    changes._add(
                        site.name, f"tweaked at the rate {rate:.2g}, with a mean loss of {loss:.3g}"
                    )
            for feed in calls:
                feed.advance(block)
        unused = (site.name for site in sites if site.name not in changes.details)
        changes.skipped = skipped | dict.fromkeys(unused, "it is in no block that the data reaches")
        if not changes.changed:
            raise nothing_to_adapt("norm to train in its blocks", changes.skipped)
        changes.notes.append(
            f"{len(names)} blocks were quantized, from {names[0]!r} on, and nothing outside them."
        )
    return changes


class _Lesson(NamedTuple):
    """One call of a block, with the variance and mean that the float block gave."""

    call: Example
    axis: int
    padding: Tensor | None
    target: Tensor

    @classmethod
    def of(
        cls, block: nn.Module, call: Example, norms: Sequence[Site], padding: Tensor | None
    ) -> "_Lesson":
        output = call.run(block)[0]
        axis = _channel_axis(output, norms)
        return cls(call, axis, padding, _moments(output, axis, padding))

    def loss(self, block: nn.Module, parameters: dict[str, Tensor]) -> Tensor:
        call = self.call.copy()
        output = torch.func.functional_call(block, parameters, call.args, dict(call.kwargs))
        return (_moments(output, self.axis, self.padding) - self.target).abs().sum(0).mean()


def _channel_axis(output: Tensor, norms: Sequence[Site]) -> int:
    """A block may move the channels around its norms, as ConvNeXt's do."""
    widths, stated = {site.dim for site in norms}, norms[0].axis
    fitting = [axis for axis in (stated, -stated) if output.size(axis) in widths]
    return fitting[0] if fitting else stated


def _moments(output: Any, axis: int, padding: Tensor | None) -> Tensor:
    rows = upcast(real_rows(tensors_in(output)[0], axis, padding))
    return torch.stack(torch.var_mean(rows, 0, correction=0))


def _contiguous_group_norms(block: nn.Module) -> contextlib.ExitStack:
    """torch's CPU backward ends the process on channels-last input that needs no gradient."""
    stack = contextlib.ExitStack()
    for module in block.modules():
        if isinstance(module, nn.GroupNorm):
            hook = module.register_forward_pre_hook(
                lambda _, args: (args[0].contiguous(), *args[1:]) if args else None
            )
            stack.enter_context(hook)
    return stack


def _train(
    name: str, block: nn.Module, keys: list[str], lessons: Sequence[_Lesson], rate: float
) -> float:
    """Take a step a lesson, and return the mean loss."""
    own = dict(block.named_parameters(remove_duplicate=False))
    if lost := [key for key in keys if key not in own or not own[key].is_floating_point()]:
        raise RewriteError(
            f"The quantizer left no float {lost[0]!r} in {name!r}. Make it spare the norms, or "
            "leave that one out with where=. The model is unchanged."
        )
    # Copies in float32, as a half type would round such small steps away.
    trained = {key: upcast(own[key].detach()).clone().requires_grad_() for key in keys}
    optimizer, total = torch.optim.Adam(trained.values(), rate), 0.0
    with undisturbed(block), torch.enable_grad(), _contiguous_group_norms(block):
        for lesson in lessons:
            loss = lesson.loss(block, {key: trained[key].to(own[key]) for key in keys})
            if not loss.isfinite():
                raise RewriteError(
                    f"The output of {name!r} has inf or NaN. Check the data and the quantizer, or "
                    "lower lr. The model is unchanged."
                )
            if loss.requires_grad:
                loss.backward(inputs=list(trained.values()))
            if all(values.grad is None for values in trained.values()):
                raise RewriteError(
                    f"No gradient passes through the quantized {name!r} to its norms. Keep rounded "
                    "weights in a float type while tweaking. The model is unchanged."
                )
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item()
    for key in keys:
        own[key].copy_(trained[key])
    return total / len(lessons)
