"""A bounded cache of lookups, for linking more rows than fit in memory."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from normkit.terms.linker import Linker
from normkit.terms.results import Match

CACHED_MATCHES = 500_000
_SHORT_TEXT = 100


class Lookup:
    """A linker's candidates, remembered for the ``(text, context)`` pairs that came last."""

    def __init__(self, linker: Linker, k: int, threshold: float | None) -> None:
        self._linker, self._k, self._threshold = linker, k, threshold
        self._cache: OrderedDict[Hashable, tuple[Match, ...]] = OrderedDict()
        self.count = 0

    def __call__(self, queries: Sequence[tuple[str, str]]) -> list[tuple[Match, ...]]:
        cache, keys = self._cache, [_key(*query) for query in queries]
        new = {key: q for key, q in zip(keys, queries, strict=True) if q[0] and key not in cache}
        if new:
            texts, contexts = zip(*new.values(), strict=True)
            lists = self._linker.candidates(texts, contexts, k=self._k, threshold=self._threshold)
            cache.update(zip(new, map(tuple, lists), strict=True))
            self.count += len(new)
        for key in filter(cache.__contains__, keys):
            cache.move_to_end(key)
        found = [cache.get(key, ()) for key in keys]
        while len(cache) * self._k > CACHED_MATCHES:
            cache.popitem(last=False)
        return found


def _key(text: str, context: str) -> Hashable:
    if not context and len(text) <= _SHORT_TEXT:
        return text
    return hashlib.blake2b(f"{text}\n{context}".encode(), digest_size=16).digest()
