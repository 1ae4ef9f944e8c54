"""Which kind of batches a model gets."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normkit._hf import example_for
from normkit.diagnostics.samples.batches import Batches, Limits, NoProcessor
from normkit.diagnostics.samples.images import from_images
from normkit.diagnostics.samples.text import from_text
from normkit.errors import FileError, OptionError


def batches_for(
    model: Any, text: str | None, images: Sequence[Path] | None, limits: Limits, *, labels: bool
) -> Batches:
    """Prepare the data as the model's own tokenizer or image processor does."""
    takes = model.main_input_name
    for given, needed, what in ((text, "input_ids", "text"), (images, "pixel_values", "images")):
        if given and takes != needed:
            raise OptionError(
                f"{type(model).__name__} reads {takes}, not {what}. Leave out --{what}, or "
                "diagnose it from Python with an example of your own."
            )
    if labels and not (takes == "input_ids" and model.can_generate()):
        raise OptionError(
            f"--loss needs a model that generates text, and {type(model).__name__} does not. From "
            "Python, give labels in the example, or loss=."
        )
    accepted = inspect.signature(model.forward).parameters
    one_kind = not {"input_ids", "pixel_values"} <= accepted.keys() or model.can_generate()
    try:
        if takes == "input_ids" and (one_kind or text):
            return from_text(model, text, limits, labels)
        if takes == "pixel_values" and (images or (one_kind and not model.can_generate())):
            return from_images(model, images, limits)
        why = "There is no built-in sample for this kind of model"
    except NoProcessor as missing:
        if text or images:
            raise FileError(f"{missing}. Put its files into the model's folder.") from missing
        why = str(missing)
    example = example_for(model)
    example |= {"labels": example["input_ids"]} if labels else {}
    note = f"{why}, so the input is random. What depends on real data may not show."
    return Batches(1, lambda index: example, [note])
