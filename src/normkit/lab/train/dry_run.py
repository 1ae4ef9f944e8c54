"""One step of each variant before any run, so that a fault shows before time is spent."""

import traceback
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn

from normkit import catalog
from normkit._model.inputs import summarize
from normkit._model.state import preserved
from normkit._variant import Variant
from normkit.errors import NormkitError, OptionError
from normkit.functional.ranks import gathered
from normkit.lab.distributed.whole_batch import mixing_layers
from normkit.lab.models.transformer import GPT
from normkit.lab.results.run import Entry, storable
from normkit.lab.train.memory import activations
from normkit.lab.train.trainer import Needs, Trainer

_FADED = 1e-5  # the share of the gradient's norm that arrives at the embeddings


class DryRun(NamedTuple):
    needs: Needs
    signature: list[float | None]  # size, loss and gradient norm: these tell two methods apart
    notices: list[str]


def dry_run(trainer: Trainer, variant: str) -> DryRun:
    """Take one step from the start of seed 0. Refuse a variant that cannot be compared."""
    try:
        return _rehearse(trainer, variant)
    except NormkitError:
        raise
    except Exception as error:  # a method may be the user's own
        if trainer.is_sharded and (obstacle := _obstacle_to_shards(error)):
            raise OptionError(
                f"{variant} cannot run under FSDP2: {obstacle}. Use parallel ddp, or leave it out."
            ) from error
        advice = "Check its options" + ", or use parallel ddp" * trainer.is_sharded
        raise OptionError(
            f"{variant} fails on its first step ({summarize(error)}). {advice}."
        ) from error


def _obstacle_to_shards(error: Exception) -> str:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if "DTensor" in str(error) or "distributed.tensor" in frame.f_globals.get("__name__", ""):
        return "it needs whole weights outside the forward pass, where a process holds only shards"
    if "scalar parameter" in str(error):
        return "it has a scalar parameter, which cannot be sharded"
    return ""


def _rehearse(trainer: Trainer, variant: str) -> DryRun:
    team, settings, notices = trainer.team, trainer.settings, []
    model = trainer.build(variant, seed=0)
    batch = trainer.share(next(trainer.data.training_batches(settings.batch_size, seed=0)))
    torch.manual_seed(0)
    with activations(model) as saved:
        own_loss = trainer.loss(model, batch)
    own_loss.backward()
    total_loss, activation_bytes = team.sum(own_loss.item(), saved.bytes)
    if team.size > 1 and not trainer.is_sharded:  # DDP must first be told of unused parameters
        for gradient in _gradients(model):
            distributed.all_reduce(gradient.div_(team.size))
    loss, gradient_norm = total_loss / team.size, _gradient_norm(model)
    size = sum(parameter.numel() for parameter in model.parameters())

    if not settings.for_images:
        notices += _causality(trainer, variant, model, batch.inputs)
    fades = isinstance(model, GPT) and _gradient_norm(model.embedding) < _FADED * gradient_norm
    if loss > trainer.blown_up or fades:
        fault = "grows" if loss > trainer.blown_up else "fades"
        notices.append(
            f"{variant} starts with a signal that {fault} from block to block, as this norm does "
            "not hold the stream's size there. Try its options, or another placement."
        )
    if team.size > 1 and mixing_layers(model):
        notices.append(
            f"{variant} may mix the samples of a batch, so every process ran those layers on all "
            "of it. That gives one process's losses, and costs speed and memory."
        )

    # The optimizer's options and the training hooks show their faults only in a whole step.
    entry = Entry(
        variant, 0, trainer.optimizer_plan(variant).learning_rates[0], *settings.sizes[-1]
    )
    state, attachment = trainer.start(entry, model, steps=1)
    trainer.step(model, state, attachment, batch)
    with torch.no_grad():  # a batch that is too large to score must not wait for a run to show
        rows = trainer.evaluation_batch(model)
        scored = trainer.data.held_out("tune", rows, settings.eval_tokens)
        trainer.loss(model.eval(), next(scored).to(settings.device))
    has_unused = team.any(any(p.requires_grad and p.grad is None for p in model.parameters()))
    needs = Needs(int(activation_bytes), has_unused)
    return DryRun(needs, storable(size, loss, gradient_norm), notices)


def _gradients(module: nn.Module) -> list[Tensor]:
    return [parameter.grad for parameter in module.parameters() if parameter.grad is not None]


def _gradient_norm(module: nn.Module) -> float:
    return gathered(nn.utils.get_total_norm(_gradients(module))).item()


def _causality(trainer: Trainer, variant: str, model: nn.Module, tokens: Tensor) -> list[str]:
    if _sees_the_future(trainer, model.eval(), tokens):
        fix = "a method that does not mix positions"
        fix += ", and a causal architecture" * (trainer.architecture is not None)
        raise OptionError(
            f"{variant} lets a token see later ones, so its loss would mean nothing. A language "
            f"model needs {fix}."
        )
    norm = trainer.choices[variant].norm
    declared = norm and "sees_ahead" in catalog.lookup(Variant.parse(norm).method).traits
    if not (_sees_the_future(trainer, model.train(), tokens) or declared):
        return []
    return [
        f"{variant} lets a token see the future in training. Validation runs in eval mode, where "
        "it does not."
    ]


def _sees_the_future(trainer: Trainer, model: nn.Module, tokens: Tensor) -> bool:
    """Change the second half of the whole batch's first sequence, and watch the first half."""
    half, altered, leads = tokens.size(1) // 2, tokens.clone(), trainer.team.leads
    if leads:
        altered[0, half:] = trainer.data.outputs - 1 - tokens[0, half:]
    early = []
    for batch in (tokens, altered):
        torch.manual_seed(0)
        with torch.no_grad(), preserved(model):  # as state may move
            early.append(model(batch)[0, :half])
    is_same = torch.allclose(early[0], early[1], rtol=1e-4, atol=1e-5, equal_nan=True)
    return trainer.team.any(leads and not is_same)
