"""Any transformers architecture, shrunk by rules that go by the names of its settings."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from normkit._hf import example_for

_HEADS = (
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
_CEILINGS = {
    r"(hidden_size|d_model|n_embd|embed_dim|embedding_size|emb_dim|dim|d_embed)": 64,
    r"(word_embed_proj_dim|projection_dim|(de|en)coder_hidden_size|output_hidden_size)": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|n_inner|hidden_dim|mlp_dim|dff).*": 96,
    r".*(attention_heads|n_heads?|num_heads|key_value_heads|num_kv_heads)": 4,
    r"(head_dim|d_kv|d_head|kv_channels|v_head_dim|.*lora_rank)": 16,
    r"(qk_.*_head_dim|rotary_dim)": 8,
    r"(num_(local_)?experts|n_routed_experts|moe_num_experts)": 4,
    r"(num_experts_per_tok|moe_topk|moe_k)": 2,
    r"(n_group|topk_group|first_k_dense_replace)": 1,
    r".*vocab_size.*": 300,
    r"max_source_positions": 24,
    r"image_size": 64,
}
_DEPTH = r"(num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth)"
_MOST_PARAMETERS = 40_000_000


def architectures() -> list[str]:
    return sorted({name for mapping in _HEADS for name in mapping})


def _shrunk(settings: dict[str, Any], layers: int, *, narrow: bool) -> dict[str, Any]:
    small = copy.deepcopy(settings)
    depths = {
        value for key, value in settings.items() if re.fullmatch(_DEPTH, key) and type(value) is int
    }
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("config"):
            small[key] = _shrunk(value, layers, narrow=narrow)
        elif key == "depths" and isinstance(value, list | tuple):
            small[key] = [min(depth, 2) for depth in value]
        elif isinstance(value, list) and len(value) in depths and "layer" in key:
            small[key] = value[:layers]
        elif key in ("out_features", "out_indices", "stage_names") and depths:
            del small[key]
        elif type(value) is int and re.fullmatch(_DEPTH, key):
            small[key] = min(value, layers)
        elif type(value) is int and key.endswith(("token_id", "token_index")) and value >= 300:
            small[key] = 2
        elif type(value) is int:
            for pattern, ceiling in _CEILINGS.items():
                if re.fullmatch(pattern, key) and (narrow or "vocab" in key):
                    small[key] = min(value, ceiling)
    return small


def _attempts(name: str) -> Iterator[tuple[Any, Any]]:
    default = transformers.AutoConfig.for_model(name)
    classes = [mapping[name] for mapping in _HEADS if name in mapping]
    for layers, narrow in ((3, True), (4, True), (2, False)):
        for kind in dict.fromkeys([classes[0], classes[-1]]):
            with contextlib.suppress(Exception):
                config = type(default).from_dict(_shrunk(default.to_dict(), layers, narrow=narrow))
                yield getattr(transformers, kind if isinstance(kind, str) else kind[0]), config


def build(name: str) -> nn.Module:
    """Return the architecture in eval mode, with random weights and random norms."""
    failure: Exception = ValueError("no configuration is small enough")
    for kind, config in _attempts(name):
        try:
            with torch.device("meta"):
                size = sum(p.numel() for p in kind(copy.deepcopy(config)).parameters())
            if size <= _MOST_PARAMETERS:
                torch.manual_seed(0)
                model = randomize(kind(config).float().eval())
                example_for(model, length=12)
                return model
        except Exception as error:
            failure = error
    raise failure


def randomize(model: nn.Module) -> nn.Module:
    """Move every gain, bias and statistic off its start, where it would hide a mistake."""
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.is_floating_point():
                continue
            if sum(size > 1 for size in parameter.shape) <= 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                fan_in = max(parameter[0].numel(), 64) if parameter.dim() != 3 else 256
                parameter.normal_(0.1 / fan_in, 0.7 * fan_in**-0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.add_(0.3 * torch.rand_like(buffer))
    return model
