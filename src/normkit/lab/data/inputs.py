"""What a comparison reads: a tokenizer, a model's configuration, and text or images."""

from pathlib import Path

from normkit import _hf
from normkit.errors import FileError, OptionError
from normkit.lab.config import Settings
from normkit.lab.data.batches import Data
from normkit.lab.data.corpus import Corpus
from normkit.lab.data.images import Images
from normkit.lab.data.tokenizing import HubTokenizer, Tokenizer
from normkit.lab.distributed.context import DistributedContext
from normkit.lab.distributed.relay import Relay
from normkit.lab.models.architecture import Architecture


class Inputs:
    """The leader loads the small ones at once. The data waits until all else has been checked."""

    def __init__(self, paths: list[Path], settings: Settings, team: DistributedContext) -> None:
        self._paths, self._settings, self._team = paths, settings, team
        self._tokenizer = Tokenizer()
        self.vocabulary = team.led(self._load_tokenizer)
        self.architecture = None
        if settings.is_from_transformers:
            configuration = team.led(lambda: _hf.read_configuration(settings.model))
            self.architecture = Architecture(configuration, settings, self.vocabulary)

    def _load_tokenizer(self) -> int:
        if self._settings.tokenizer is not None:
            self._tokenizer = HubTokenizer(self._settings.tokenizer)
        return self._tokenizer.size

    def read(self, keep_in: Path | None, progress: bool) -> Data:
        def load() -> Data:
            is_images = self._settings.for_images
            return self._images(progress) if is_images else self._text(keep_in, progress)

        return load() if self._team.size == 1 else Relay(load, self._team)

    def _text(self, keep_in: Path | None, progress: bool) -> Corpus:
        for path in filter(Path.is_dir, self._paths):
            raise FileError(
                f"{path} is a folder. Name the text files in it; or, for a folder of images, "
                "choose the model resnet or vit."
            )
        context = self._settings.context
        return Corpus(self._paths, context, self._tokenizer, keep_in=keep_in, progress=progress)

    def _images(self, progress: bool) -> Images:
        if len(self._paths) != 1:
            raise OptionError(
                f"The model {self._settings.model} takes one folder, with a folder of images for "
                f"each class, but got {len(self._paths)} paths. Held-out images can go beside "
                "train/, in val/ or test/."
            )
        return Images(self._paths[0], self._settings.image_size, progress=progress)
