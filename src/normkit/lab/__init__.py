"""Fair comparisons of norms on small reference models, and of their speed."""

from typing import TYPE_CHECKING

from normkit._lazy import lazy_names

if TYPE_CHECKING:
    from normkit.lab.bench.results import Benchmark
    from normkit.lab.bench.runner import bench
    from normkit.lab.compare import compare
    from normkit.lab.config import Settings
    from normkit.lab.evonorm_search.record import Search
    from normkit.lab.evonorm_search.search import search_evonorm
    from normkit.lab.models.resnet import ResNet
    from normkit.lab.models.transformer import GPT, ViT
    from normkit.lab.results.comparison import Comparison
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "GPT": "models.transformer",
            "ViT": "models.transformer",
            "ResNet": "models.resnet",
            "Comparison": "results.comparison",
            "compare": "compare",
            "Settings": "config",
            "Benchmark": "bench.results",
            "bench": "bench.runner",
            "Search": "evonorm_search.record",
            "search_evonorm": "evonorm_search.search",
        },
    )

__all__ = [
    "GPT",
    "Benchmark",
    "Comparison",
    "ResNet",
    "Search",
    "Settings",
    "ViT",
    "bench",
    "compare",
    "search_evonorm",
]
