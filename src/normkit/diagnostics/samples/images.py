"""Batches of images, from a folder or a built-in photograph."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from normkit import _hf
from normkit._model.inputs import summarize
from normkit.diagnostics.samples.batches import Batches, Limits, NoProcessor
from normkit.errors import FileError
from normkit.tables.images import SUFFIXES, open_image, visible_files


def list_images(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise FileError(f"{folder} is not a folder. Give the folder that holds the images.")
    visible = [path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES]
    if not visible:
        raise FileError(f"{folder} holds no images. They end in {', '.join(SUFFIXES)}.")
    return visible


def from_images(model: Any, paths: Sequence[Path] | None, limits: Limits) -> Batches:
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
