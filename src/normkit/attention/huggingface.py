"""Attentions inside a transformers model, through that library's attention interface."""

import functools
import numbers
from typing import Any

import torch
from torch import Tensor, nn

from normkit import catalog
from normkit._extras import require
from normkit.attention.core import Function, keyword_only
from normkit.attention.multihead import lookup
from normkit.errors import InputError, OptionError, unknown

# The interface hands over no positions and takes back one tensor, so these options cannot work.
_UNAVAILABLE = {"slopes", "theta", "offset", "rope_cos", "rope_sin", "block_size", "state"}
_UNAVAILABLE |= {"return_regularizer", "gain", "bias"}

# Measured, they would differ between a whole pass and cached generation.
_DEVIATIONS = {"query_std", "key_std"}

# What some models do to softmax scores, by the argument that asks for it.
_SOFTMAX_FEATURES = {
    "softcap": "caps its scores",
    "position_bias": "adds a position bias to its scores",
    "s_aux": "has attention sinks",
}


def register_with_transformers(name: str, **options: float | bool) -> str:
    """Register an attention's function with transformers, and return the name that it has there.

    Pass that as ``attn_implementation``, or to ``model.set_attn_implementation``. The model keeps
    its projections, positions and key-value cache. Its scale is used where the function takes one.
    This changes what the model computes, so a pretrained one needs training afterwards.

    Args:
        name: An attention with the trait ``drop_in``.
        **options: For the function.

    Example:
        >>> register_with_transformers("nala", power=2)
        'normkit_nala_power=2'
    """
    method, hosted = lookup(name)
    if "drop_in" not in method.traits:
        fitting = [
            other.name for other in catalog.methods("attention") if "drop_in" in other.traits
        ]
        raise OptionError(
            f"{name} is not a function of a model's queries, keys and values alone, which is all "
            f"that transformers hands over. Use MultiHeadAttention, or: {', '.join(fitting)}."
        )
    accepted = keyword_only(hosted.function).keys() - _UNAVAILABLE
    for option, value in options.items():
        if option not in accepted:
            raise unknown(f"option for {name} in transformers,", option, accepted)
        if not isinstance(value, numbers.Real | str):
            raise OptionError(f"{option} must be a plain value in transformers, not {value!r}.")
    if (_DEVIATIONS & accepted) - options.keys():
        raise OptionError(
            f"In transformers {name} keeps no statistics: pass query_std and key_std."
        )
    require("transformers", extra="hf", purpose="Registering an attention")
    from transformers import AttentionInterface, AttentionMaskInterface

    # Options are part of the name, or a second registration would change the first one's models.
    label = "_".join(["normkit", method.name, *(f"{k}={v}" for k, v in sorted(options.items()))])
    function = functools.partial(hosted.function, **options)
    takes_scale = "scale" in accepted - options.keys()
    AttentionInterface.register(label, functools.partial(_forward, function, takes_scale))
    # Without a mask function of its name, transformers would pass no mask at all.
    AttentionMaskInterface.register(label, AttentionMaskInterface()["sdpa"])
    return label


def _forward(
    function: Function,
    takes_scale: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for argument, feature in _SOFTMAX_FEATURES.items():
        if others.get(argument) is not None:
            raise InputError(
                f"{type(module).__name__} {feature}, which normkit's attentions do not. Turn that "
                "off in the model's config, or keep its own attention."
            )
    if dropout:
        raise InputError(
            f"{type(module).__name__} drops attention weights at a rate of {dropout}, which "
            "normkit's attentions do not. Set the attention dropout in the model's config to 0."
        )
    if attention_mask is None:  # one query is the newest token, and sees the whole cache
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        causal = bool(causal) and query.size(-2) > 1
    else:
        attention_mask, causal = _factored(attention_mask)
    scale = {"scale": scaling} if takes_scale and scaling is not None else {}
    y = function(query, key, value, attn_mask=attention_mask, is_causal=causal, **scale)
    return y.transpose(1, 2).contiguous(), None


def _factored(mask: Tensor) -> tuple[Tensor, bool]:
    """Turn a mask into padding and ``is_causal`` if it is no more, to keep the linear form."""
    if mask.dtype == torch.bool and mask.size(-2) > 1 and not torch.compiler.is_compiling():
        padding = mask[..., -1:, :]
        for causal in (True, False):
            if torch.equal(
                mask, padding.expand_as(mask).tril() if causal else padding.expand_as(mask)
            ):
                return padding, causal
    return mask, False
