"""Batches for a transformers model: from a text file, a folder of images, or a built-in sample."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from normkit import _hf
from normkit._hf import example_for
from normkit._model.inputs import summarize
from normkit.errors import FileError, OptionError
from normkit.tables.decoding import Encoding
from normkit.tables.images import SUFFIXES, open_image, visible_files
from normkit.tables.text import read_text

MAX_TEXT_BYTES = 1 << 26
_MAX_CHARACTERS_PER_TOKEN = 32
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


@dataclass(frozen=True)
class Limits:
    length: int
    batch_size: int
    batches: int


@dataclass
class Batches:
    """Batches that are made as they are needed, and what a reader should know about them."""

    count: int
    make: Callable[[int], dict[str, Any]]
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.make, range(self.count))


class NoProcessor(Exception):
    """A model came without the files that turn data into its input."""


def batches_for(
    model: Any, text: str | None, images: Sequence[Path] | None, limits: Limits, *, labels: bool
) -> Batches:
    """Prepare the data as the model's own tokenizer or image processor does."""
    takes = model.main_input_name
    for given, needed, what in ((text, "input_ids", "text"), (images, "pixel_values", "images")):
        if given and takes != needed:
            raise OptionError(
                f"{type(model).__name__} reads {takes}, not {what}. Leave out --{what}, or "
                "diagnose it from Python with an example of your own."
            )
    if labels and not (takes == "input_ids" and model.can_generate()):
        raise OptionError(
            f"--loss needs a model that generates text, and {type(model).__name__} does not. From "
            "Python, give labels in the example, or loss=."
        )
    accepted = inspect.signature(model.forward).parameters
    one_kind = not {"input_ids", "pixel_values"} <= accepted.keys() or model.can_generate()
    try:
        if takes == "input_ids" and (one_kind or text):
            return _from_text(model, text, limits, labels)
        if takes == "pixel_values" and (images or (one_kind and not model.can_generate())):
            return _from_images(model, images, limits)
        why = "There is no built-in sample for this kind of model"
    except NoProcessor as missing:
        if text or images:
            raise FileError(f"{missing}. Put its files into the model's folder.") from missing
        why = str(missing)
    example = example_for(model)
    example |= {"labels": example["input_ids"]} if labels else {}
    note = f"{why}, so the input is random. What depends on real data may not show."
    return Batches(1, lambda index: example, [note])


def load_text(path: Path, encoding: Encoding = None) -> str:
    return read_text(path, limit=MAX_TEXT_BYTES, encoding=encoding).strip()


def _from_text(model: Any, text: str | None, limits: Limits, labels: bool) -> Batches:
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
    start = (text or _SAMPLE_TEXT)[: most * _MAX_CHARACTERS_PER_TOKEN]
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


def list_images(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise FileError(f"{folder} is not a folder. Give the folder that holds the images.")
    visible = [path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES]
    if not visible:
        raise FileError(f"{folder} holds no images. They end in {', '.join(SUFFIXES)}.")
    return visible


def _from_images(model: Any, paths: Sequence[Path] | None, limits: Limits) -> Batches:
    try:
        processor = _hf.load_image_processor(model.name_or_path)
    except FileError as error:
        cause = summarize(error.__cause__ or error)
        raise NoProcessor(f"The image processor cannot be loaded ({cause})") from error

    def prepared(images: list[Image.Image]) -> dict[str, Any]:
        if getattr(model.config, "num_channels", 3) == 1:
            images = [image.convert("L") for image in images]
        return dict(processor(images=images, return_tensors="pt").to(model.device, model.dtype))

    if paths is None:
        note = "The data is one built-in photograph, in four crops. Give your own with --images."
        return Batches(1, lambda index: prepared(_sample_images()), [note])
    most, notes = limits.batch_size * limits.batches, []
    if len(paths) > most:  # evenly, since neighbours are often of one class
        notes.append(f"{most:,} of the {len(paths):,} images were used. --batches takes more.")
        paths = [paths[index * len(paths) // most] for index in range(most)]
    groups = [paths[at : at + limits.batch_size] for at in range(0, len(paths), limits.batch_size)]
    return Batches(len(groups), lambda index: prepared(list(map(open_image, groups[index]))), notes)


def _sample_images() -> list[Image.Image]:
    """Crop the portrait of Grace Hopper that comes with matplotlib."""
    from matplotlib import cbook

    photograph = open_image(Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))))
    boxes = [(0, 0, 512, 600), (96, 40, 416, 360), (0, 0, 300, 300), (180, 280, 500, 600)]
    return [photograph.crop(box) for box in boxes]
