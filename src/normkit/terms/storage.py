"""A saved index: ``linker.json`` and ``linker.safetensors`` in one folder.

Texts, embeddings and weights are stored. What they quickly give is worked out again: the n-gram
tables, and faiss's index.
"""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from normkit._files import check_folder, replacing_folder
from normkit._formats import check_digest, digest, file_digest, read_manifest, reporting_damage
from normkit.errors import OptionError
from normkit.terms.dense import EmbeddingView, Space
from normkit.terms.encoders import Encoder
from normkit.terms.entries import Entries
from normkit.terms.index import Index
from normkit.terms.lexical import NgramView
from normkit.terms.ranker import Mix

FORMAT_VERSION = 1
_MANIFEST, _TENSORS = "linker.json", "linker.safetensors"
_LIMIT = 1 << 34  # bytes of the manifest, which holds every alias


class State(NamedTuple):
    """All that a linker has built and learned."""

    search: Index
    mix: Mix
    choices: tuple[str, ...]
    fingerprint: str
    composites: frozenset[str]  # keys of examples with several ids: seen, but not in the index


def check_destination(folder: Path, *, overwrite: bool) -> None:
    check_folder(folder, overwrite=overwrite, manifest=_MANIFEST)


def save(state: State, folder: Path, *, overwrite: bool) -> None:
    check_destination(folder, overwrite=overwrite)
    index, entries = state.search, state.search.entries
    arrays: dict[str, Any] = {
        name: getattr(entries, name) for name in ("sizes", "listed", "counts")
    }
    arrays["hubness"] = index.hubness
    if index.dense is not None:
        arrays["vectors"] = index.dense.vectors
        arrays |= index.dense.space._asdict() if index.dense.space else {}
    if index.contexts is not None:
        arrays["context_pairs"] = index.contexts.pairs
        arrays["context_vectors"] = getattr(index.contexts.views[-1], "vectors", None)
    arrays = {name: np.ascontiguousarray(x) for name, x in arrays.items() if x is not None}
    manifest = {
        "format_version": FORMAT_VERSION,
        "fingerprint": state.fingerprint,
        "encoder": index.dense and index.dense.encoder.name,
        "choices": state.choices,
        "mix": dataclasses.asdict(state.mix),
        "ids": entries.ids,
        "texts": entries.texts,
        "contexts": index.contexts and index.contexts.texts,
        "composites": sorted(state.composites),
    }
    with replacing_folder(folder) as staging:
        safetensors.numpy.save_file(arrays, staging / _TENSORS)
        manifest["sha256"] = _checksum(staging, manifest)
        (staging / _MANIFEST).write_text(json.dumps(manifest) + "\n", "utf-8")


def load(folder: Path, encoder: Encoder | None, fingerprint: str | None = None) -> State | None:
    """Read an index. Given a ``fingerprint``, return ``None`` unless there is one that has it."""
    if fingerprint and not (folder / _MANIFEST).exists():
        return None
    manifest = read_manifest(folder / _MANIFEST, FORMAT_VERSION, writer="Linker.save", limit=_LIMIT)
    damage = functools.partial(reporting_damage, folder, "Remove the index and build it again.")
    with damage():
        if fingerprint and fingerprint != manifest["fingerprint"]:
            return None
        stored = manifest.pop("sha256")
        check_digest(_checksum(folder, manifest), stored)
        arrays, named = safetensors.numpy.load_file(folder / _TENSORS), manifest["encoder"]
    if "vectors" not in arrays and encoder is not None:
        raise OptionError("This index was built without an encoder. Leave encoder= out.")
    if "vectors" in arrays and encoder is None and named is None:
        raise OptionError("This index was built with an encoder object. Pass it as encoder=.")
    with damage():
        index = _index(manifest, arrays, encoder)
        learned = Mix(**manifest["mix"]), tuple(manifest["choices"])
        return State(index, *learned, manifest["fingerprint"], frozenset(manifest["composites"]))


def _checksum(folder: Path, manifest: dict[str, Any]) -> str:
    return digest([manifest, file_digest(folder / _TENSORS)])


def _index(manifest: dict[str, Any], arrays: dict[str, Any], encoder: Encoder | None) -> Index:
    entries = Entries(
        manifest["ids"], arrays["sizes"], manifest["texts"], arrays["listed"], arrays["counts"]
    )
    index = Index(entries, NgramView(entries.keys), hubness=arrays.get("hubness"))
    if "vectors" in arrays:
        space = Space(arrays["mean"], arrays["projection"]) if "mean" in arrays else None
        encoder = encoder or Encoder(manifest["encoder"])
        index.dense = EmbeddingView(encoder, arrays["vectors"], space, probe=entries.keys[0])
    if manifest["contexts"]:
        index.add_contexts(
            manifest["contexts"], arrays["context_pairs"], arrays.get("context_vectors")
        )
    return index
