"""Batches of tokens, from a file or a built-in text."""

import functools
import itertools
from pathlib import Path
from typing import Any

import torch

from normkit import _hf
from normkit._model.inputs import summarize
from normkit.diagnostics.samples.batches import Batches, Limits, NoProcessor
from normkit.errors import FileError
from normkit.tables.decoding import Encoding
from normkit.tables.text import read_text

MAX_TEXT_BYTES = 1 << 26
_MOST_CHARACTERS_A_TOKEN = 32
_SAMPLE_TEXT = """\
The ferry left the harbour shortly after seven, when the fog had lifted enough for the pilot to \
see the second buoy. Most of the passengers stayed below and drank coffee. A woman who repaired \
clocks for a living stood at the rail, and explained to her nephew why a pendulum runs slow in \
summer.

"The rod grows longer in the heat," she said. "Not by much, but there are 86,400 seconds in a \
day."

Bread needs only four things: flour, water, salt and time. Mix 500 grams of flour with 350 of \
water, wait half an hour, and then add the salt and the yeast. The dough is ready when it has \
doubled and a finger leaves a dent that fills slowly. Bake it at 230 degrees for forty minutes.

On Tuesday the town council voted, by nine to four, to close the old bridge to cars. Shop owners \
on the east bank fear that they will lose customers, while the school has asked for the change \
since 2019. The mayor promised to review the decision after one year, and to publish the traffic \
counts.

A hash table stores each key in a slot that is computed from the key itself. When two keys want \
the same slot, one of them moves on to the next free one. Lookups stay fast as long as the table \
is less than about two thirds full; beyond that, it pays to build a larger table and start again.

Why do leaves turn red in autumn? As the days shorten, a tree breaks down its green pigment and \
stores the parts for spring. The yellow that remains was there all along, but the red is new.
"""


def load_text(path: Path, encoding: Encoding = None) -> str:
    return read_text(path, limit=MAX_TEXT_BYTES, encoding=encoding).strip()


def from_text(model: Any, text: str | None, limits: Limits, labels: bool) -> Batches:
    """Cut the start of the text into sequences, each with the special tokens that it would get."""
    try:
        tokenizer = _hf.load_tokenizer(model.name_or_path, model.config)
    except FileError as error:
        cause = summarize(error.__cause__ or error)
        raise NoProcessor(f"The model's tokenizer cannot be loaded ({cause})") from error
    config = model.config.get_text_config()
    longest = min(
        getattr(config, "max_position_embeddings", None) or 1 << 30, tokenizer.model_max_length
    )
    length = min(limits.length if text else 64, longest)
    before, after = _special_tokens(tokenizer)
    room = max(1, length - len(before) - len(after))
    most = room * limits.batch_size * limits.batches
    start = (text or _SAMPLE_TEXT)[: most * _MOST_CHARACTERS_A_TOKEN]
    ids = tokenizer(start, add_special_tokens=False, verbose=False)["input_ids"]
    if not ids:
        raise FileError("The model's tokenizer finds no token in the text. Give other text.")
    notes = [] if text else ["The data is a short built-in text. Give your own with --text."]
    if text and (len(ids) > most or len(start) < len(text)):
        notes.append(
            f"The text's first {min(most, len(ids)):,} tokens were used. --batches takes more."
        )
    ids = ids[:most] if text else ids[: room * limits.batch_size]
    rows = [[*before, *ids[at : at + room], *after] for at in range(0, len(ids), room)]

    def make(index: int) -> dict[str, Any]:
        own = [torch.tensor(row) for row in rows[index * limits.batch_size :][: limits.batch_size]]
        pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        tokens = pad(own, padding_value=tokenizer.pad_token_id or 0).to(model.device)
        mask = pad([torch.ones_like(row) for row in own]).to(model.device)
        batch = {"input_ids": tokens, "attention_mask": mask}
        if model.config.is_encoder_decoder:  # the decoder repeats the text
            batch |= _decoder_input(model, tokens, mask)
        return batch | ({"labels": tokens.masked_fill(mask == 0, -100)} if labels else {})

    return Batches(-(-len(rows) // limits.batch_size), make, notes)


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the tokens that go before a sequence, and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, special = encoded["input_ids"], encoded["special_tokens_mask"]
    before, after = (len(list(itertools.takewhile(bool, s))) for s in (special, special[::-1]))
    return ids[:before], ids[max(before, len(ids) - after) :]


def _decoder_input(model: Any, tokens: torch.Tensor, mask: torch.Tensor) -> dict[str, Any]:
    shifted = tokens.roll(1, 1)
    shifted[:, 0] = getattr(model.config, "decoder_start_token_id", None) or 0
    return {"decoder_input_ids": shifted, "decoder_attention_mask": mask}
