"""Training a sentence encoder on aliases, and on titles with their skills."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from normkit import _hf
from normkit._options import check_float, check_int
from normkit.terms.inputs import Source
from normkit.terms.training.folders import TRAINED, Location, check_output, choose_device
from normkit.terms.training.loop import Schedule, optimize, seeded
from normkit.terms.training.pairing import Anchor, Pairing, contrastive_loss


def train_encoder(
    base: Location,
    output: Location,
    *,
    vocabulary: Source | None = None,
    examples: Source | None = None,
    pairs: Iterable[Any] | None = None,
    epochs: int = 1,
    batch_size: int = 64,
    lr: float = 5e-5,
    temperature: float = 0.05,
    max_tokens: int = 128,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> list[float]:
    """Train an encoder for `Linker`, save it, and return each epoch's mean loss.

    Each text ``t_i`` is given a partner ``p_i``: another text of its concept, or its skills. The
    loss is ``-log softmax_j(cos(t_i, p_j) / temperature)[i]`` over a batch, in both directions.
    Rows that share a concept or a text are left out of each other's softmax.

    Training on aliases is ClinLinker's first stage (Gallego et al. 2024), with this loss in place
    of SapBERT's multi-similarity loss. Training on skills follows the abstract of VacancySBERT
    (Bocharova et al. 2023), which names no loss. The loss is checked against that of
    sentence-transformers.

    Args:
        base: The name or folder of a sentence-transformers model, or of a plain text encoder.
        output: The folder to write, whole or not at all. ``Linker(encoder=output)`` takes it.
        vocabulary: As `Linker` takes it.
        examples: Labelled texts, as `Linker` takes them. They count as further aliases.
        pairs: ``(title, skills)`` rows, or any texts that belong together. They need no labels.
            Skills are one text or a list.
        batch_size: Pairs in a step. The more, the more negatives each has.
        max_tokens: Longer texts are cut in training. The saved model keeps its own limit.
        device: By default an accelerator, if there is one.
        overwrite: Replace a model that was trained into ``output`` earlier.
    """
    schedule = Schedule(epochs, check_int("batch_size", batch_size, at_least=2), lr, seed)
    temperature = check_float("temperature", temperature, above=0)
    max_tokens = check_int("max_tokens", max_tokens, at_least=4)
    check_output(output, base, overwrite=overwrite)
    pairing = Pairing(vocabulary, examples, pairs)
    manifest = {
        "kind": "encoder",
        "base": os.fspath(base),
        **dataclasses.asdict(schedule),
        "temperature": temperature,
        "max_tokens": max_tokens,
    }
    with seeded(schedule.seed):
        model = _hf.load_encoder(os.fspath(base), str(choose_device(device)))
        model.float()  # half precision would round small steps away

        def loss_of(anchors: list[Anchor]) -> Tensor:
            rows = [anchor.draw() for anchor in anchors]
            first, second = (_embed(model, side, max_tokens) for side in zip(*rows, strict=True))
            return contrastive_loss(first, second, pairing.related(rows), temperature)

        # Entered before training, so that a place that cannot be written shows at once.
        with TRAINED.writing(output, manifest) as staging:
            sources = [pairing.aliases, pairing.pairs]
            losses = optimize(model, sources, loss_of, schedule, progress=progress)
            manifest["losses"] = losses
            model.save(str(staging), create_model_card=False, safe_serialization=True)
    return losses


def _embed(model: Any, texts: Iterable[str], max_tokens: int) -> Tensor:
    """Do what ``encode`` does, with gradients."""
    prompt = model.prompts.get(model.default_prompt_name) or ""
    tokenize = getattr(model, "preprocess", None) or model.tokenize  # renamed within version 5
    limit = model.max_seq_length
    if cut := limit is not None and max_tokens < limit < float("inf"):
        model.max_seq_length = max_tokens
    features = tokenize([prompt + text for text in texts])
    if cut:
        model.max_seq_length = limit
    on_device = {
        name: value.to(model.device) if isinstance(value, Tensor) else value
        for name, value in features.items()
    }
    return model(on_device)["sentence_embedding"]
