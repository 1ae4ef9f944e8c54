"""The settings of a comparison, and their checks. This module needs no torch."""

import dataclasses
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from normkit._variant import Variant
from normkit.errors import OptionError, unknown

PRECISIONS = ("float32", "bfloat16", "float16")
_PARALLELS = ("ddp", "fsdp")
_AXES = ("norms", "placements", "attentions", "optimizers")
_LARGEST = {"seeds": 1000, "blocks": 10_000, "steps": 10**8, "image_size": 1024}

# Where each model's defaults differ from the GPT's, and the settings that it has no use for.
MODELS: dict[str, dict[str, Any]] = {
    "gpt": {},
    "resnet": {
        "norms": ("batchnorm", "groupnorm", "evonorm_s0"),
        **{"steps": 200, "blocks": 3, "width": 16, "batch_size": 32},
    },
    "vit": {"steps": 200, "batch_size": 32},
}
_UNUSED = {
    "gpt": ("image_size",),
    "resnet": ("attentions", "heads", "context", "tokenizer"),
    "vit": ("context", "tokenizer"),
}
_CONFIGURED = ("placements", "attentions", "blocks", "width", "heads")  # by a transformers model

# These change how a comparison runs and not what it finds, so a resume may change them.
_NOT_STORED = ("parallel", "checkpoint_seconds")


class Size(NamedTuple):
    blocks: int
    width: int


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything about a comparison but its data. The defaults are the GPT's.

    Attributes:
        model: ``"gpt"`` for text; ``"resnet"`` or ``"vit"`` for images. Or a transformers
            language model, to train from scratch: its name on the hub, its folder or its
            ``config.json``.
        tokenizer: A Hugging Face tokenizer's name, folder or ``tokenizer.json``. By default a
            token is a byte.
        norms: The variants: catalogue names, each with any options, as in
            ``"seednorm:num_heads=4"``. A list, or one string with commas.
        placements: Where the norms go, written the same way.
        attentions: Likewise.
        optimizers: Likewise. Every norm runs under every placement, attention and optimizer.
        steps: Optimizer steps a run.
        seeds: How many seeds to run.
        learning_rates: The grid of peak rates that every variant is tuned on. By default
            each optimizer has its own.
        blocks: Residual blocks.
        width: Channels of the residual stream; in a ResNet, of its first stage.
        heads: Attention heads.
        context: Tokens in a sequence.
        image_size: Images are scaled and cropped to squares of this many pixels a side.
        batch_size: Sequences or images in a step, in all processes together.
        weight_decay: On the parameters that ``param_groups`` selects.
        eval_tokens: At most this many tokens or images of a held-out split are scored.
        device: Any torch device. Under torchrun, a kind of device, such as ``"cuda"``.
        precision: ``"float32"``, or ``"bfloat16"`` or ``"float16"`` under autocast.
        parallel: How several processes hold the model: ``"ddp"`` for a copy each, or ``"fsdp"``
            for shards, by FSDP2.
        checkpoint_seconds: How often a run under way is saved in the output folder.
    """

    model: str = "gpt"
    tokenizer: str | None = None
    norms: Sequence[str] = ("layernorm", "rmsnorm", "dyt")
    placements: Sequence[str] = ("pre",)
    attentions: Sequence[str] = ("softmax",)
    optimizers: Sequence[str] = ("adamw",)
    steps: int = 100
    seeds: int = 3
    learning_rates: Sequence[float] = ()
    blocks: int = 4
    width: int = 64
    heads: int = 2
    context: int = 64
    image_size: int = 32
    batch_size: int = 12
    weight_decay: float = 0.1
    eval_tokens: int = 16_384
    device: str = "cpu"
    precision: str = "float32"
    parallel: str = "ddp"
    checkpoint_seconds: float = 300.0

    def __post_init__(self) -> None:
        cleaned = {
            field.name: _count(field.name, getattr(self, field.name))
            for field in dataclasses.fields(self)
            if field.type is int
        } | {
            **{axis: _names(axis, getattr(self, axis)) for axis in _AXES},
            "learning_rates": _learning_rates(self.learning_rates),
            "model": _model(self.model),
            "tokenizer": _tokenizer(self.tokenizer),
            "weight_decay": _number("weight_decay", self.weight_decay),
            "checkpoint_seconds": _number("checkpoint_seconds", self.checkpoint_seconds),
            "device": str(self.device),
            "precision": str(self.precision).removeprefix("torch."),
        }
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)
        if self.precision not in PRECISIONS:
            raise unknown("precision", self.precision, PRECISIONS)
        if self.parallel not in _PARALLELS:
            raise unknown("kind of parallel", self.parallel, _PARALLELS)
        self._refuse(n for n in self._unused if getattr(self, n) != getattr(Settings, n))

    @property
    def _unused(self) -> tuple[str, ...]:
        return _UNUSED.get(self.model, (*_CONFIGURED, *_UNUSED["gpt"]))

    def _refuse(self, names: Iterable[str]) -> None:
        for name in names:
            if self.is_from_transformers and name in _CONFIGURED:
                raise OptionError(
                    f"The configuration of {self.model} decides its {name}. Leave that setting "
                    "out, and edit a copy of its config.json; or use the model gpt."
                )
            raise OptionError(f"The model {self.model} has no {name}. Leave that setting out.")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        for name in values:
            if name not in names:
                raise unknown("setting", name, names)
        defaults = MODELS.get(_model(values.get("model", cls.model)), {})
        if "optimizers" in values:  # to compare optimizers, one norm will do
            defaults = defaults | {"norms": defaults.get("norms", cls.norms)[:1]}
        settings = cls(**defaults | dict(values))
        if settings.is_from_transformers:  # even at the GPT's default, a size would mislead
            settings._refuse(name for name in _CONFIGURED if name in values)
        return settings

    @property
    def lengths(self) -> tuple[int, ...]:
        return (self.steps,)

    @property
    def sizes(self) -> list[Size]:
        return [Size(self.blocks, self.width)]

    @property
    def is_task(self) -> bool:
        return self.model == "task"

    @property
    def for_images(self) -> bool:
        return self.model in ("resnet", "vit")

    @property
    def is_from_transformers(self) -> bool:
        return self.model not in MODELS

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that decide the results."""
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in dataclasses.asdict(self).items()
            if value is not None and name not in (*self._unused, *_NOT_STORED)
        }


def _model(value: Any) -> str:
    """Return a reference model's name, or else a name with a slash, for transformers."""
    if isinstance(value, str) and value in MODELS:
        return value
    name = _source(value) if isinstance(value, str | os.PathLike) else ""
    if "/" not in name and not name.endswith(".json"):
        raise OptionError(
            f"{unknown('model', value, MODELS)} Or give a transformers model: its whole name on "
            "the hub, as in openai-community/gpt2, its folder, or its config.json."
        )
    return name


def _tokenizer(value: Any) -> str | None:
    if value is not None and not (value and isinstance(value, str | os.PathLike)):
        raise OptionError(
            f"tokenizer takes a name on the hub or a path, but got {type(value).__name__} "
            f"{str(value)[:40]!r}. Store a loaded one with save_pretrained, and give that folder."
        )
    return None if value is None else _source(value)


def _source(value: str | os.PathLike[str]) -> str:
    """Return a name on the hub as it is, and a path in one spelling that has a slash."""
    path = Path(value)
    if isinstance(value, str) and value.startswith("~/"):
        path = path.expanduser()
    if isinstance(value, str) and not (value and os.path.lexists(path)):
        return value
    return path.as_posix() if len(path.parts) > 1 else f"./{path}"


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return list(value) if isinstance(value, Iterable) else [value]


def _names(axis: str, value: Any) -> tuple[str, ...]:
    names = [str(Variant.parse(item)) for item in _items(value)]
    if not names:
        raise OptionError(
            f"{axis} is empty. Name at least one, such as {getattr(Settings, axis)[0]}."
        )
    for name in names:
        if names.count(name) > 1:
            raise OptionError(f"{axis} names {name!r} twice. Name each variant once.")
    return tuple(names)


def _learning_rates(value: Any) -> tuple[float, ...]:
    rates = sorted({_number("Each of learning_rates", item) for item in _items(value)})
    if 0 in rates:
        raise OptionError(f"learning_rates must be numbers above 0, but got {value!r}.")
    return tuple(rates)


def _number(name: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise OptionError(f"{name} must be a finite number that is not negative, not {value!r}.")
    return number


def _count(name: str, value: Any) -> int:
    largest = _LARGEST.get(name, 2**31)
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not 1 <= int(value) <= largest:
        raise OptionError(f"{name} must be a whole number from 1 to {largest:,}, not {value!r}.")
    return int(value)
