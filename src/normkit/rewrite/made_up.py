"""Input made up for a transformers model, where the user has given none."""

import inspect
from typing import Any

import torch

from normkit._model.inputs import Example, summarize
from normkit.errors import RewriteError


def example_for(model: Any, seed: int = 0, length: int = 32) -> dict[str, Any]:
    """Make up keyword arguments that a text, image or speech model accepts."""
    generator = torch.Generator().manual_seed(seed)
    config, accepted = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(1, *shape, generator=generator).to(model.device, model.dtype)

    def tokens() -> torch.Tensor:
        vocabulary = getattr(config.get_text_config(), "vocab_size", None) or 4
        return torch.randint(3, min(vocabulary, 1000), (1, length), generator=generator)

    def image() -> torch.Tensor:
        size = getattr(vision, "image_size", None) or 224
        sides = (size, size) if isinstance(size, int) else size
        return noise(getattr(vision, "num_channels", None) or 3, *sides)

    makers = {
        "input_ids": lambda: tokens().to(model.device),
        "pixel_values": image,
        "input_values": lambda: noise(8000),
        "input_features": lambda: noise(config.num_mel_bins, 2 * config.max_source_positions),
    }
    available = [name for name in makers if name in accepted]
    failure = f"it takes {model.main_input_name}"
    for names in dict.fromkeys([tuple(available), *((name,) for name in available)]):
        try:
            example = {name: makers[name]() for name in names}
            if config.is_encoder_decoder and "decoder_input_ids" in accepted:
                example["decoder_input_ids"] = makers["input_ids"]()
            Example.of(example).run(model)
        except Exception as error:
            failure = summarize(error)
        else:
            return example
    raise RewriteError(
        f"Cannot make up input for {type(model).__name__} ({failure}). "
        "Rewrite it from Python, with an example of your own."
    )
