"""``load``: replay a stored recipe on the original architecture, and fill in the weights."""

import contextlib
import copy
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from normkit import _hf, catalog
from normkit._checkpoints import recipe, state_dicts, stock
from normkit._checkpoints.recipe import FORMAT, Note
from normkit._model.inputs import summarize, unwrapped
from normkit._model.undo import Journal
from normkit._storage import Document
from normkit.errors import FileError, InputError, NormkitError, RewriteError
from normkit.rewrite import edits
from normkit.rewrite.changes import TOLERANCE, transaction

Stored: TypeAlias = dict[str, Callable[[], Tensor]]  # each tensor is read when it is needed

# Any other value can name a kernel to download and run.
_ATTENTIONS, _EXPERTS = ("eager", "sdpa"), ("eager", "batched_mm", "grouped_mm")
_PEFT_WRAPPERS = re.compile(r"\.(?:base_layer|original_module)\b")


def load(folder: str | os.PathLike[str] | Mapping[str, Any], model: nn.Module | None = None) -> Any:
    """Return a stored model, with its rewrites.

    Args:
        folder: What :func:`save` wrote, or what ``save_pretrained`` or Trainer wrote of a
            rewritten model or of its PEFT adapter. With a ``model``, also a state dict, a Lightning
            checkpoint that ``torch.load`` has read, or a safetensors file.
        model: The architecture as it was before any rewrite; it is changed in place, or not at
            all. For an adapter, the base model. A transformers model is rebuilt without this, in
            eval mode.
    """
    if isinstance(folder, Mapping):
        state = folder.get("state_dict", folder)
        return _load_state("The state dict", state, model)
    folder = Path(folder)
    bare = folder / "model.safetensors" if folder.is_dir() else folder  # as Trainer names it
    if model is not None and bare.is_file() and not (folder / FORMAT.name).exists():
        return _load_state(str(bare), _read_state(bare), model)
    with FORMAT.reading(folder) as manifest:
        description, is_adapter = manifest["transformers"], bool(manifest["adapter"])
    if is_adapter:
        return _load_adapter(folder, manifest, model)
    rebuilt = model is None
    model = _rebuild(folder, description) if model is None else model
    inner = unwrapped(model)
    with _fitting(folder, inner) as journal, contextlib.ExitStack() as files:
        stored: Stored = {}
        for name in manifest["weights"]:
            file = files.enter_context(safetensors.safe_open(folder / name, "pt"))
            stored |= {key: functools.partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118
        stored |= {alias: stored[name] for alias, name in manifest["aliases"].items()}
        _replay(journal, inner, manifest["recipe"])
        layers = recipe.catalogue_layers(inner)
        for name, method in manifest["layers"].items():
            if layers.get(name) != method:
                raise RewriteError(f"{name!r} was a {method}, put in by hand")
        _fill(journal, inner, stock.without_records(stored), rebuilt=rebuilt)
        for name, buffer in recipe.unsaved_buffers(inner) if rebuilt else ():
            types = {str(dtype): dtype for dtype in TOLERANCE}
            buffer.data = buffer.to(types.get(manifest["buffer_types"].get(name), buffer.dtype))
        _set_attention(inner, description)
    state_dicts.set_changed(inner, manifest["changed"])
    return model


def load_any(name: str, *, trust_remote_code: bool = False) -> Any:
    """Load a folder that :func:`load` opens, a transformers folder, or a name on the hub."""
    if (Path(name) / FORMAT.name).exists():
        return load(name)
    return _hf.load_model(name, trust_remote_code=trust_remote_code)


@contextlib.contextmanager
def _fitting(source: object, model: nn.Module) -> Iterator[Journal]:
    """Change the model for good or, with one clear error, not at all."""
    with transaction(model) as (changes, journal):
        try:
            yield journal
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
                f"{source} does not fit this model, or is damaged: {cause}. Pass the architecture "
                "that was saved, before any rewrite. The model is unchanged."
            ) from error
    changes._forget()


def _read_state(file: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(file)
    except (safetensors.SafetensorError, OSError) as error:
        raise FileError(
            f"{file} is not a safetensors file ({error}), and normkit loads no pickle. If you "
            "trust this checkpoint, call normkit.load(torch.load(path), model)."
        ) from error


def _load_state(source: str, state: Mapping[str, Any], model: nn.Module | None) -> Any:
    if model is None:
        raise InputError("A state dict holds no architecture. Call normkit.load(state, model).")
    inner = unwrapped(model)
    changed = {name: recipe.changed(module) for name, module in recipe.named_modules(inner)}
    with _fitting(source, inner) as journal:
        _replay(journal, inner, state_dicts.stored_recipe(state))
        stored = {key: state[key].detach for key in stock.without_records(state)}
        _fill(journal, inner, stored, rebuilt=False)
    state_dicts.set_changed(inner, changed)
    return model


def _replay(journal: Journal, model: nn.Module, notes: list[Note]) -> None:
    def by_module(edits: Iterable[Note]) -> list[Note]:
        """A module that has several names is recorded under each, but edited once."""
        names = dict(recipe.named_modules(model))
        return sorted((note for note in edits if note["name"] in names), key=lambda n: n["name"])

    if present := list(recipe.recipe(model)):
        if by_module(recipe.structural(present)) != by_module(recipe.structural(notes)):
            raise RewriteError("the model has had other rewrites")
        return
    edited: dict[nn.Module, str] = {}
    for note in notes:
        name = note["name"]
        if edited.get(model.get_submodule(name), name) == name:
            edits.replay(journal, model, note)
            edited[model.get_submodule(name)] = name


def _untie(model: nn.Module, stored: Stored) -> None:
    """Part what a configuration ties and the saved model did not, such as Flan-T5's head."""
    shared: dict[Tensor, dict[object, nn.Parameter]] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if (source := stored.get(name)) is None:
            continue
        parts = shared.setdefault(parameter, {})
        if source not in parts:
            parts[source] = copy.deepcopy(parameter) if parts else parameter
        if parts[source] is not parameter:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, parts[source])


def _fill(journal: Journal, model: nn.Module, stored: Stored, *, rebuilt: bool) -> None:
    """Give the model the stored values. A ``rebuilt`` one also takes their dtypes and ties."""
    if rebuilt:
        _untie(model, stored)
    modules = dict(model.named_modules())
    for name, module in modules.items():
        # A head that was built anew after fold gave it a bias has no note of that.
        key = recipe.joined(name, "bias")
        if isinstance(module, nn.Linear) and module.bias is None and key in stored:
            edits.add_bias(journal, model, name, module.out_features)
    state = stock.without_records(model.state_dict(keep_vars=True))
    sources = {state[name]: name for name in stored if name in state}
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    missing = {name for name in state if state[name] not in sources and name not in unsaved}
    if odd := sorted(missing | (stored.keys() - state.keys())):
        raise RewriteError(f"{odd[0]!r} is only in the {'file' if odd[0] in stored else 'model'}")
    for name, read in stored.items():
        other = stored[sources[state[name]]]
        if other is not read and not torch.equal(other(), read()):
            raise RewriteError(f"{name!r} is tied in the model, and was not when saved")
    for target, name in sources.items():
        owner = model.get_submodule(name.rpartition(".")[0])
        values, made = stored[name](), {note["edit"] for note in recipe.notes(owner)}
        # A resized vocabulary changes the head, and with it a bias whose size the recipe has.
        is_resized = isinstance(owner, nn.Linear) and (
            rebuilt or ("add_bias" in made and target is owner.bias)
        )
        if target.is_meta or (values.shape != target.shape and not is_resized):
            found = "on the meta device" if target.is_meta else tuple(target.shape)
            raise RewriteError(f"{name!r} is {tuple(values.shape)}, and in the model {found}")
        # A gain that a swap widened must stay wide, whatever the rest of the model is.
        widened = values.dtype == torch.float32 and "replace" in made and target.element_size() < 4
        dtype = values.dtype if rebuilt or widened else target.dtype
        like = target if values.shape == target.shape else values
        fresh = torch.empty_like(like, dtype=dtype, device=target.device).copy_(values)
        if rebuilt:  # nobody else holds this model, so its random weights need not be kept
            target.data = fresh
            if isinstance(owner, nn.Linear) and target is owner.weight:
                owner.out_features, owner.in_features = fresh.shape
        else:
            journal.set_values(target, fresh)


def _model_class(folder: Path, description: Any) -> Any:
    if not (name := description and description.get("architecture")):
        raise FileError(
            f"{folder} does not hold one of transformers' own architectures. Build the model as it "
            "was before any rewrite, and call normkit.load(folder, model)."
        )
    if (kind := _hf.stock_class(name)) is None:
        raise FileError(
            f"{folder} holds a {name!r}, which this version of transformers does not have. "
            "Upgrade it, or pass the model to normkit.load."
        )
    return kind


def _prepared(config: Any, description: Document) -> Any:
    """Take the seal off a stored configuration, and choose among the built-in implementations."""

    def known(attention: Any) -> Any:
        if isinstance(attention, dict):
            return {key: known(part) for key, part in attention.items()}
        return attention if attention in _ATTENTIONS else None

    stock.unseal(config)
    experts = description["experts"]
    config._attn_implementation = known(description["attention"])
    config._experts_implementation = experts if experts in _EXPERTS else None
    return config


def _rebuild(folder: Path, description: Any) -> Any:
    """Build the saved architecture, with random weights."""
    kind = _model_class(folder, description)
    try:
        config = _prepared(kind.config_class.from_json_file(folder / "config.json"), description)
        with torch.random.fork_rng(devices=[]):
            model = kind._from_config(config, dtype=getattr(torch, description["dtype"]))
        if (folder / "generation_config.json").is_file():
            model.generation_config = _hf.transformers().GenerationConfig.from_pretrained(folder)
    except Exception as error:  # each architecture checks its configuration in its own way
        raise FileError(
            f"The configuration in {folder} is damaged ({summarize(error)})."
        ) from error
    model.name_or_path = model.config.name_or_path = str(folder)
    return model.eval()


def _set_attention(model: Any, description: Any) -> None:
    """Register and set any of normkit's attentions that the saved model had."""

    def registered(attention: Any, present: Any) -> Any:
        if isinstance(attention, dict):
            parts = present if isinstance(present, dict) else dict.fromkeys(attention, present)
            return {key: registered(part, parts[key]) for key, part in attention.items()}
        return _register(attention) if recipe.has_our_attention(attention) else present

    if description and recipe.has_our_attention(description["attention"]):
        present = recipe.attentions(model.config)
        model.set_attn_implementation(registered(description["attention"], present))


def _register(label: str) -> str:
    """Register the attention of a name such as ``normkit_nala_power=2``, which has its options."""
    from normkit.attention import register_with_transformers

    text = f"{label.removeprefix(recipe.ATTENTION_PREFIX)}_"
    names = [m.name for m in catalog.methods("attention") if text.startswith(f"{m.name}_")]
    if name := max(names, key=len, default=""):
        pairs = re.findall(r"(\w+?)=([^_]*)_", text.removeprefix(f"{name}_"))
        options = {key: _option_value(value) for key, value in pairs}
        if register_with_transformers(name, **options) == label:
            return label
    raise RewriteError(f"its attention {label!r} is not registered")


def _option_value(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return {"True": True, "False": False}.get(text, text)


def _load_adapter(folder: Path, manifest: Document, base: Any) -> Any:
    """Replay the recipe on the base, and let PEFT load the adapter and the rewritten tensors."""
    try:
        import peft
    except ImportError as error:
        raise FileError(f"{folder} holds a PEFT adapter. Install peft to open it.") from error
    base = _load_base(folder, manifest) if base is None else unwrapped(base)
    notes = [
        note | {"name": _PEFT_WRAPPERS.sub("", note["name"])}
        for note in manifest["recipe"]
        if ".modules_to_save." not in note["name"]
    ]
    with _fitting(folder, base) as journal:
        _replay(journal, base, notes)
        _set_attention(base, manifest["transformers"])
        config = peft.PeftConfig.from_pretrained(str(folder))
        if getattr(config, "megatron_config", None):
            raise RewriteError("its configuration names a module to import, which is never done")
    changed = manifest["changed"]
    state_dicts.set_changed(base, {_PEFT_WRAPPERS.sub("", name): changed[name] for name in changed})
    model = peft.PeftModel.from_pretrained(base, folder, config=config)
    found = recipe.structural(recipe.recipe(model.get_base_model()))
    if any(note not in found for note in recipe.structural(manifest["recipe"])):
        raise FileError(
            f"{folder} is of a model whose adapter layers were rewritten too. Repeat those steps "
            "in their order, and call the PEFT model's load_adapter."
        )
    return model.eval()


def _load_base(folder: Path, manifest: Document) -> Any:
    description, name = manifest["transformers"], manifest["adapter"]["base"]
    if not name:
        raise FileError(
            f"{folder} holds an adapter, and names no base model. Load the base as it was before "
            "any rewrite, and call normkit.load(folder, base)."
        )
    kind = _model_class(folder, description)
    if (Path(name) / FORMAT.name).exists() and not (Path(name) / stock.ADAPTER_WEIGHTS).exists():
        return load(name)
    with _hf.loading("base model", name, "Load it yourself, and call normkit.load(folder, base)."):
        config = _prepared(kind.config_class.from_dict(manifest["adapter"]["config"]), description)
        options = {"dtype": getattr(torch, description["dtype"]), "use_safetensors": True}
        # A resized embedding and a new head are in the adapter.
        return kind.from_pretrained(name, config=config, ignore_mismatched_sizes=True, **options)
