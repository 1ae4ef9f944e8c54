"""How the contract tests build and call the conditional layers and the heads."""

from support.layer_examples import Example

_BIASED = {"test_a_token_of_zeros_gives_no_nan": "its network's biases make zeros no fixed point"}


def _with_map(layer, x):
    return layer(x, x[:, :2].flip(-1))


def _first_pixel(x):
    return x.flatten(2)[..., :1].sum(2)  # the sum makes it zero where there are no pixels


def _as_utterances(layer, x):
    return layer(x if x.dim() > 2 else x.reshape(1, -1, x.size(-1))).reshape(x.shape)


EXAMPLES = {
    "spade": Example({"cond_dim": 2, "hidden_dim": 4}, _with_map, planar=True, exempt=_BIASED),
    "fade": Example({"cond_dim": 2}, _with_map, planar=True, exempt=_BIASED),
    "adain": Example({"alpha": 0.8}, lambda layer, x: layer(x, x.sin())),
    "adalin": Example(call=lambda layer, x: layer(x, _first_pixel(x), -_first_pixel(x.flip(1)))),
    "gdwct": Example(
        {"num_groups": 16, "hidden_dim": 8},
        lambda layer, x: layer(x, _first_pixel(x)),
        exempt=_BIASED | {"test_checkpointing": "its losses refuse the reentrant kind"},
    ),
    "attentive_batchnorm": Example({"hidden_dim": 4}, _as_utterances, channels_first=False),
    "msgnorm": Example(call=lambda layer, x: layer(x, x.cos()), channels_first=False),
    "ebv": Example({"num_classes": 64}),
    "mip": Example(
        {"shapes": {"bias": (64,)}, "hidden_dims": (8,)},
        lambda layer, x: layer(x.sigmoid())["bias"].to(x.dtype),
        channels_first=False,
        exempt=_BIASED | {"test_channels_last_stays_channels_last": "it returns parameters"},
    ),
}
