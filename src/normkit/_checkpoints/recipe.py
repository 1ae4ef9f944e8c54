"""What a model remembers of its rewrites, and the manifest that stores it.

Everything is kept on the module that it concerns, so it follows that module into a copy, a wrapper
or another model.
"""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from torch import Tensor, nn

import normkit
from normkit import _hf, catalog
from normkit._model.detect.standin import own_class
from normkit._storage import Document, Format, digest, file_digest

Note: TypeAlias = dict[str, Any]

NOTES = "_normkit_edits"  # the structural edits of this module, in order
CHANGED = "_normkit_changed"  # its tensors that a rewrite changed, each with its means or None
ADDED = "_normkit_added"  # set if a rewrite or an adaptation put this module in
BIASED = "_normkit_biased"  # the children that gained a bias

FORMAT_VERSION = 2
# No stock loader looks for this name, so none can put these weights into the original layers.
WEIGHTS = "normkit.safetensors"
ATTENTION_PREFIX = "normkit_"

_TRAINING_WRAPPERS = re.compile(r"\._(?:fsdp|checkpoint)_wrapped_module\b")


def _checksum(manifest: Document, folder: Path) -> str:
    if manifest["format_version"] == 1:
        return file_digest(folder / WEIGHTS)
    if any(Path(name).name != name for name in manifest["weights"]):
        raise ValueError("it names weights outside its folder")
    return digest([manifest, [file_digest(folder / name) for name in manifest["weights"]]])


def _from_version_1(manifest: Document) -> Document:
    return manifest | {"weights": [WEIGHTS], "changed": {}, "adapter": None}


FORMAT = Format(
    writer="normkit.save",
    version=FORMAT_VERSION,
    name="normkit.json",
    migrations={1: _from_version_1},
    checksum=_checksum,
    lists_files=True,
)


def notes(module: nn.Module) -> tuple[Note, ...]:
    return vars(module).get(NOTES, ())


def changed(module: nn.Module) -> dict[str, Any]:
    return vars(module).get(CHANGED, {})


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules under their names in a state dict, where training's wrappers have none."""
    for name, module in model.named_modules():
        yield _TRAINING_WRAPPERS.sub("", f".{name}")[1:], module


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that the module itself adds to a state dict."""
    tensors = (module._parameters | module._buffers).items()
    unsaved = module._non_persistent_buffers_set
    return {key: tensor for key, tensor in tensors if tensor is not None and key not in unsaved}


def joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key


def recipe(model: nn.Module) -> Iterator[Note]:
    """Yield the edits that turn the original architecture into this model."""
    for name, module in named_modules(model):
        yield from ({"name": name, **note} for note in notes(module))
        for key in vars(module).get(BIASED, ()):
            # Resizing the vocabulary builds a new head, with the old one's bias but not its notes.
            child = module._modules.get(key)
            bias = child._parameters.get("bias") if child is not None and not notes(child) else None
            if bias is not None:
                yield {"name": joined(name, key), "edit": "add_bias", "size": len(bias)}


def structural(edits: Iterable[Note]) -> list[Note]:
    """Return, as JSON would, the edits without which the same weights give another function."""
    return as_json([note for note in edits if note["edit"] != "accelerate"])


def as_json(edits: Iterable[Note]) -> list[Note]:
    """Return plain data. An edit with a value that JSON lacks can be compared, but not replayed."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, type):
            known = (method.name for method in catalog.methods() if method.build is value)
            return next(known, value.__qualname__)
        return {"unstorable": type(value).__name__}

    return json.loads(json.dumps(list(edits), default=stand_in))


def catalogue_layers(model: nn.Module) -> dict[str, str]:
    """Name the catalogue's layers, which may also have been put in by hand, with no recipe."""
    names = {method.build: method.name for method in catalog.methods()}
    kinds = ((name, own_class(module)) for name, module in named_modules(model))
    return {name: names[kind] for name, kind in kinds if kind in names}


def unsaved_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the buffers that a model computes for itself, such as rotary frequencies."""
    for name, module in named_modules(model):
        for key in sorted(module._non_persistent_buffers_set):
            if (buffer := module._buffers.get(key)) is not None:
                yield joined(name, key), buffer


def attentions(config: Any) -> Any:
    """Return a transformers configuration's attention, or a dict of them if its parts differ."""
    own = config._attn_implementation
    parts = {key: getattr(config, key, None) for key in config.sub_configs}
    others = {key: attentions(part) for key, part in parts.items() if part is not None}
    return own if all(other == own for other in others.values()) else {"": own, **others}


def has_our_attention(attention: Any) -> bool:
    if isinstance(attention, dict):
        return any(map(has_our_attention, attention.values()))
    return str(attention).startswith(ATTENTION_PREFIX)


def stock_name(model: nn.Module) -> str | None:
    """Return the name of the model's class, if that is one of transformers' own."""
    kind = own_class(model)
    kind = kind.__bases__[-1] if kind.__name__.startswith("FSDP") else kind  # as fully_shard names
    is_stock = _hf.is_pretrained(model) and _hf.stock_class(kind.__name__) is kind
    return kind.__name__ if is_stock else None


def manifest(model: Any, weights: list[str], aliases: dict[str, str]) -> Document:
    """Describe a model. This reads no tensor's values, so one rank of many can call it."""
    description = None
    if _hf.is_pretrained(model):
        description = {
            "architecture": stock_name(model),
            "dtype": str(model.dtype).removeprefix("torch."),
            "attention": attentions(model.config),
            "experts": getattr(model.config, "_experts_implementation", None),
        }
    return {
        "normkit": normkit.__version__,
        "transformers": description,
        "recipe": as_json(recipe(model)),
        "layers": catalogue_layers(model),
        "weights": weights,
        "aliases": aliases,
        "buffer_types": {name: str(buffer.dtype) for name, buffer in unsaved_buffers(model)},
        "changed": {name: changed(part) for name, part in named_modules(model) if changed(part)},
        "adapter": None,
    }
