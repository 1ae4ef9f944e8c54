"""Models from transformers: loaded by name, or rebuilt from a configuration."""

import contextlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from normkit._extras import require
from normkit._model.inputs import Example, summarize
from normkit.errors import FileError, RewriteError
from normkit.rewrite.made_up import example_for

_COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model"),
    *("sentencepiece.bpe.model", "source.spm", "target.spm", "normalizer.json"),
    *("chat_template.jinja", "preprocessor_config.json", "processor_config.json"),
)
# Any other value can name a kernel to download and run.
_ATTENTIONS, _EXPERTS = ("eager", "sdpa"), ("eager", "batched_mm", "grouped_mm")


def _transformers() -> ModuleType:
    return require("transformers", extra="hf", purpose="Loading a model by its name or folder")


def _is_pretrained(model: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(model, _transformers().PreTrainedModel)


def _stock_class(name: Any) -> Any:
    """Return one of transformers' own model classes. No other code can be named."""
    library = _transformers()
    kind = getattr(library, name, None) if isinstance(name, str) and name.isidentifier() else None
    return kind if isinstance(kind, type) and issubclass(kind, library.PreTrainedModel) else None


def describe(model: Any) -> dict[str, Any] | None:
    """Return what :func:`rebuild` needs beyond ``config.json``, if it can rebuild this model."""
    if not _is_pretrained(model) or _stock_class(type(model).__name__) is not type(model):
        return None
    return {
        "architecture": type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "attention": model.config._attn_implementation,
        "experts": getattr(model.config, "_experts_implementation", None),
    }


def write_companions(model: Any, folder: Path, tokenizer: Any) -> None:
    if _is_pretrained(model):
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


def rebuild(folder: Path, description: Any) -> Any:
    """Build the saved architecture, with random weights."""
    if not isinstance(description, dict):
        raise FileError(
            f"{folder} does not hold one of transformers' own architectures. Build the model as it "
            "was before any rewrite, and call normkit.load(folder, model)."
        )
    library, kind = _transformers(), _stock_class(description.get("architecture"))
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


def from_pretrained(name: str, *, trust_remote_code: bool = False) -> Any:
    """Load a hub name or a folder, with the head that its configuration names."""
    library = _transformers()
    local = Path(name).is_dir()
    if not local and (
        Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1
    ):
        raise FileError(f"{name} is not a folder. Give a model's folder, or its name on the hub.")
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        kind = _stock_class(next(iter(config.architectures or ()), None))
        if kind is None:
            mapped = [key for key in getattr(config, "auto_map", {}) if key.startswith("AutoModel")]
            kind = getattr(library, max(mapped, key=len, default="AutoModel"))
        if not trust_remote_code:
            config._attn_implementation = config._experts_implementation = None
        options = {"config": config, "trust_remote_code": trust_remote_code}
        # use_safetensors: a checkpoint in torch's own format is a pickle.
        model, report = kind.from_pretrained(
            name, use_safetensors=True, output_loading_info=True, **options
        )
    except Exception as error:  # the hub, the network and each architecture have their own
        hint = (
            "Add --trust-remote-code to run its code"
            if "custom code" in str(error)
            else ("Give the hub name or folder of a transformers model with safetensors weights")
        )
        raise FileError(f"Cannot load the model {name!r} ({summarize(error)}). {hint}.") from error
    if (missing := sorted(report["missing_keys"])) and not _runs_without(model, missing):
        raise FileError(
            f"The checkpoint {name!r} lacks {missing[0]!r} ({len(missing)} in all), which "
            "would be left random. If it was rewritten, it must be stored with normkit.save."
        )
    if not local:
        _fetch_companions(name)
    return model.eval()


def _runs_without(model: Any, names: list[str]) -> bool:
    """Whether these are vectors that eval never reads, as wav2vec 2.0's mask embedding is.

    A matrix that one example does not read may still be an expert's, so it never passes.
    """
    state = model.state_dict()
    vectors = [state[name] for name in names if name in state and state[name].is_floating_point()]
    if len(vectors) < len(names) or any(vector.squeeze().dim() > 1 for vector in vectors):
        return False
    values = [vector.clone() for vector in vectors]
    try:
        for vector in vectors:
            vector.fill_(torch.nan)
        return not any(output.isnan().any() for output in Example.of(example_for(model)).run(model))
    except RewriteError:
        return False
    finally:
        for vector, kept in zip(vectors, values, strict=True):
            vector.copy_(kept)


def _fetch_companions(name: str) -> None:
    from huggingface_hub import hf_hub_download

    for file in _COMPANIONS:
        try:
            hf_hub_download(name, file)
        except Exception:  # most of these files do not exist for any one model
            continue


@contextlib.contextmanager
def without_progress_bars(wanted: bool) -> Iterator[None]:
    logging = _transformers().logging
    hide = wanted and logging.is_progress_bar_enabled()
    try:
        if hide:
            logging.disable_progress_bar()
        yield
    finally:
        if hide:
            logging.enable_progress_bar()


def tokenizer_for(model: Any) -> Any:
    """Load the tokenizer from where the model came. No code of its own is run."""
    tokenizer = _transformers().AutoTokenizer.from_pretrained(
        model.name_or_path, config=model.config, trust_remote_code=False
    )
    # Without its files a tokenizer may still load, knowing little but its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise FileNotFoundError("it has no vocabulary")
    return tokenizer


def image_processor_for(model: Any) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(model.name_or_path, trust_remote_code=False)
