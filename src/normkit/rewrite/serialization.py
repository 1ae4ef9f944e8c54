"""``save`` and ``load``: safetensors weights beside the recipe that rebuilds their model."""

import copy
import json
import os
import shutil
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

import normkit
from normkit import _hf, catalog
from normkit._files import check_folder
from normkit._model.detect.sites import UNFINISHED
from normkit._model.detect.standin import own_class
from normkit._model.inputs import summarize, unwrapped
from normkit._model.undo import Journal
from normkit._storage import Format, file_digest
from normkit.errors import FileError, NormkitError, RewriteError
from normkit.nn.core.blend import Blend
from normkit.rewrite import edits
from normkit.rewrite.changes import TOLERANCE, transaction

FORMAT_VERSION = 1
MANIFEST = "normkit.json"
# No stock loader looks for this name, so none can put these weights into the original layers.
WEIGHTS = "normkit.safetensors"
_FORMAT = Format(
    writer="normkit.save",
    version=FORMAT_VERSION,
    name=MANIFEST,
    checksum=lambda manifest, folder: file_digest(folder / WEIGHTS),
    lists_files=True,
)
_COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model"),
    *("sentencepiece.bpe.model", "source.spm", "target.spm", "normalizer.json"),
    *("chat_template.jinja", "preprocessor_config.json", "processor_config.json"),
)
# Any other value can name a kernel to download and run.
_ATTENTIONS, _EXPERTS = ("eager", "sdpa"), ("eager", "batched_mm", "grouped_mm")
_OTHER_WEIGHTS = ("*.safetensors", "*.bin", "*.h5", "*.msgpack", "*.gguf")


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    overwrite: bool = False,
) -> None:
    """Write a model's weights and the recipe of its rewrites, whole or not at all.

    A transformers model also gets its configuration, and the tokenizer's files from where it was
    loaded.

    Args:
        model: Any module, rewritten or not. Of a compiled or data-parallel one, the module inside.
        folder: Where to write. It must be new or empty unless ``overwrite`` is set.
        tokenizer: Anything with ``save_pretrained``, to store instead of the original files.
        overwrite: Replace a model that ``save`` stored there. Other files stay.
    """
    model, folder = unwrapped(model), Path(folder)
    check_destination(folder, overwrite=overwrite)
    for name, module in model.named_modules():
        if isinstance(module, Blend):
            raise RewriteError(f"Cannot save {name!r}: {UNFINISHED}, or store the state dict.")
    tensors, aliases = _distinct_tensors(model)
    manifest = {
        "normkit": normkit.__version__,
        "transformers": _describe(model),
        "recipe": list(edits.recipe(model)),
        "layers": _catalogue_layers(model),
        "aliases": aliases,
        "buffer_types": {name: str(buffer.dtype) for name, buffer in _unsaved_buffers(model)},
        "sha256": None,  # its place in the file
    }
    try:
        json.dumps(manifest, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RewriteError(f"A swap's option cannot be stored as JSON ({error}).") from None
    with _FORMAT.writing(folder, manifest) as staging:
        safetensors.torch.save_file(tensors, staging / WEIGHTS)
        _write_companions(model, staging, tokenizer)


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """Refuse a folder that must not be written."""
    check_folder(folder, overwrite=True)
    for pattern in _OTHER_WEIGHTS:
        if other := next((path for path in folder.glob(pattern) if path.name != WEIGHTS), None):
            raise FileError(f"{folder} holds another model's {other.name}. Choose another folder.")
    check_folder(folder, overwrite=overwrite)


def _distinct_tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return each tensor of the state once, and for its further names the one that it is under."""
    tensors, aliases = {}, {}
    first: dict[Any, str] = {}
    storages = set()
    for name, tensor in model.state_dict().items():
        if type(tensor) is not Tensor or tensor.is_meta or tensor.is_quantized:
            raise RewriteError(
                f"Cannot save {name!r}: it is offloaded, sharded, quantized or not a tensor. "
                "Save the model while it is whole."
            )
        key = _identity(tensor)
        if tensor.numel() and key in first:
            aliases[name] = first[key]
            continue
        first[key], storage = name, tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    return tensors, aliases


def _unsaved_buffers(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the buffers that a model computes for itself, such as rotary frequencies."""
    state = model.state_dict()
    return [(name, buffer) for name, buffer in model.named_buffers() if name not in state]


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _catalogue_layers(model: nn.Module) -> dict[str, str]:
    """Name the catalogue's layers, which may also have been put in by hand, with no recipe."""
    names = {method.build: method.name for method in catalog.methods()}
    return {
        name: names[own_class(module)]
        for name, module in model.named_modules()
        if own_class(module) in names
    }


def load_any(name: str, *, trust_remote_code: bool = False) -> Any:
    """Load a folder that :func:`save` wrote, a transformers folder, or a name on the hub."""
    if (Path(name) / MANIFEST).exists():
        return load(name)
    model = _hf.load_model(name, trust_remote_code=trust_remote_code)
    if not Path(name).is_dir():
        _fetch_companions(name)
    return model


def load(folder: str | os.PathLike[str], model: nn.Module | None = None) -> Any:
    """Return the model that :func:`save` stored.

    Args:
        folder: What ``save`` wrote.
        model: The architecture as it was before any rewrite; it is changed in place, or not at
            all. A transformers model is rebuilt without this, in eval mode.
    """
    folder = Path(folder)
    with _FORMAT.reading(folder) as manifest:
        rebuilt = model is None
    if model is None:
        model = _rebuild(folder, manifest.get("transformers"))

    inner = unwrapped(model)
    with transaction(inner) as (changes, journal):
        try:
            _replay(journal, inner, manifest)
            _fill(journal, inner, folder, manifest["aliases"], take_types=rebuilt)
            for name, buffer in _unsaved_buffers(model) if rebuilt else ():
                types = {str(dtype): dtype for dtype in TOLERANCE}
                buffer.data = buffer.to(types.get(manifest["buffer_types"].get(name), buffer.dtype))
        except (
            NormkitError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
            RuntimeError,
        ) as error:
            cause = str(error).rstrip(".") if isinstance(error, NormkitError) else summarize(error)
            raise FileError(
                f"{folder} does not fit this model, or is damaged: {cause}. Pass the architecture "
                "that was saved, before any rewrite. The model is unchanged."
            ) from error
    changes._forget()
    return model


def _replay(journal: Journal, model: nn.Module, manifest: dict[str, Any]) -> None:
    present = json.loads(json.dumps(list(edits.recipe(model))))
    if present and present != manifest["recipe"]:
        raise RewriteError("the model has had other rewrites")
    for note in [] if present else manifest["recipe"]:
        edits.replay(journal, model, note)
    layers = _catalogue_layers(model)
    for name, method in manifest["layers"].items():
        if layers.get(name) != method:
            raise RewriteError(f"{name!r} was a {method}, put in by hand")


def _untie(model: nn.Module, stored: dict[str, str]) -> None:
    """Part what a configuration ties and the saved model did not, such as Flan-T5's head."""
    shared: dict[Tensor, dict[str, nn.Parameter]] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        parts, source = shared.setdefault(parameter, {}), stored.get(name, name)
        if source not in parts:
            parts[source] = copy.deepcopy(parameter) if parts else parameter
        if parts[source] is not parameter:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, parts[source])


def _fill(
    journal: Journal, model: nn.Module, folder: Path, aliases: dict[str, str], *, take_types: bool
) -> None:
    state = model.state_dict(keep_vars=True)
    swapped = {note["name"] for note in edits.recipe(model) if note["edit"] == "replace"}
    with safetensors.safe_open(folder / WEIGHTS, "pt") as file:
        stored = {name: name for name in file.keys()} | aliases  # noqa: SIM118 (not a dict)
        if odd := sorted(stored.keys() ^ state.keys()):
            raise RewriteError(
                f"{odd[0]!r} is only in the {'file' if odd[0] in stored else 'model'}"
            )
        if take_types:
            _untie(model, stored)
            state = model.state_dict(keep_vars=True)
        sources: dict[Tensor, str] = {}
        for name, target in state.items():
            if sources.setdefault(target, stored[name]) != stored[name]:
                raise RewriteError(f"{name!r} is tied in the model, and was not when saved")
        for target, name in sources.items():
            values = file.get_tensor(name)
            if values.shape != target.shape or target.is_meta:
                found = "on the meta device" if target.is_meta else tuple(target.shape)
                raise RewriteError(f"{name!r} is {tuple(values.shape)}, and in the model {found}")
            # A gain that a swap widened must stay wide, whatever the rest of the model is.
            widened = values.dtype == torch.float32 and name.rpartition(".")[0] in swapped
            dtype = (
                values.dtype
                if take_types or (widened and target.element_size() < 4)
                else target.dtype
            )
            fresh = torch.empty_like(target, dtype=dtype, requires_grad=False).copy_(values)
            if take_types:  # nobody else holds this model, so its random weights need not be kept
                target.data = fresh
            else:
                journal.set_values(target, fresh)


def _describe(model: Any) -> dict[str, Any] | None:
    """Return what :func:`rebuild` needs beyond ``config.json``, if it can rebuild this model."""
    if not _hf.is_pretrained(model) or _hf.stock_class(type(model).__name__) is not type(model):
        return None
    return {
        "architecture": type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "attention": model.config._attn_implementation,
        "experts": getattr(model.config, "_experts_implementation", None),
    }


def _write_companions(model: Any, folder: Path, tokenizer: Any) -> None:
    if _hf.is_pretrained(model):
        model.config.to_json_file(folder / "config.json")
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
        for name in _COMPANIONS:
            if source := _local_file(model.name_or_path, name):
                shutil.copyfile(source, folder / name)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _local_file(origin: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if not origin or Path(origin).is_dir():
        return Path(origin, name) if origin and Path(origin, name).is_file() else None
    try:
        cached = try_to_load_from_cache(origin, name)
    except ValueError:  # a folder that is gone, which is no name on the hub either
        return None
    return Path(cached) if isinstance(cached, str) else None


def _rebuild(folder: Path, description: Any) -> Any:
    """Build the saved architecture, with random weights."""
    if not isinstance(description, dict):
        raise FileError(
            f"{folder} does not hold one of transformers' own architectures. Build the model as it "
            "was before any rewrite, and call normkit.load(folder, model)."
        )
    library, kind = _hf.transformers(), _hf.stock_class(description.get("architecture"))
    if kind is None:
        raise FileError(
            f"{folder} holds a {description.get('architecture')!r}, which this version of "
            "transformers does not have. Upgrade it, or pass the model to normkit.load."
        )
    try:
        config = kind.config_class.from_json_file(folder / "config.json")
        attention, experts = description["attention"], description["experts"]
        config._attn_implementation = attention if attention in _ATTENTIONS else None
        config._experts_implementation = experts if experts in _EXPERTS else None
        with torch.random.fork_rng(devices=[]):
            model = kind._from_config(config, dtype=getattr(torch, description["dtype"]))
        if (folder / "generation_config.json").is_file():
            model.generation_config = library.GenerationConfig.from_pretrained(folder)
    except Exception as error:  # each architecture checks its configuration in its own way
        raise FileError(
            f"The configuration in {folder} is damaged ({summarize(error)})."
        ) from error
    model.name_or_path = model.config.name_or_path = str(folder)
    return model.eval()


def _fetch_companions(name: str) -> None:
    from huggingface_hub import hf_hub_download

    for file in _COMPANIONS:
        try:
            hf_hub_download(name, file)
        except Exception:  # most of these files do not exist for any one model
            continue
