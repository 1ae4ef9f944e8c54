"""Fair comparisons of norms on your own model or a reference model, and of their speed."""

from typing import TYPE_CHECKING

from normkit._exports import publish

if TYPE_CHECKING:
    from normkit.lab.bench.runner import bench
    from normkit.lab.bench.timing import Benchmark, Timing
    from normkit.lab.compare import compare
    from normkit.lab.config import Settings
    from normkit.lab.evonorm_search.record import Search
    from normkit.lab.evonorm_search.search import search_evonorm
    from normkit.lab.models.resnet import ResNet
    from normkit.lab.models.transformer import GPT, ViT
    from normkit.lab.results.comparison import Comparison
    from normkit.lab.results.summary import Standing
    from normkit.lab.task import Task

__all__ = [
    "GPT",
    "Benchmark",
    "Comparison",
    "ResNet",
    "Search",
    "Settings",
    "Standing",
    "Task",
    "Timing",
    "ViT",
    "bench",
    "compare",
    "search_evonorm",
]

publish(__name__)
