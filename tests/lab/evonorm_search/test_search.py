"""The EvoNorm search, on two classes of tiny images that differ in colour."""

import itertools
import json
import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image

import normkit
from normkit import NormkitError
from normkit.lab import Search, search_evonorm
from normkit.lab.data.images import Images
from normkit.lab.evonorm_search.fitness import Judge, Rejected, Trial
from normkit.lab.evonorm_search.record import Candidate, SearchSettings
from normkit.lab.evonorm_search.search import pareto_front, propose, random_graph

SAMPLE = Path(__file__).parents[2] / "formats" / "search-v1.json"
SMALL = {"image_size": 9, "width": 4, "num_groups": 2, "batch_size": 8, "anchors": "mobilenet"}
SHORT = {"steps": 3, "quality_steps": 2, "stability_steps": 1, "final_steps": 2, "final_seeds": 1}
TINY = SMALL | SHORT | {"candidates": 36, "random_start": 2, "min_accuracy": 0.5, "finalists": 2}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for label, name in enumerate(("red", "green")):
        (folder / name).mkdir()
        for number in range(30):
            pixels = random.integers(100, size=(9, 9, 3), dtype=np.uint8)
            pixels[..., label] += 120
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def finished(pictures, tmp_path_factory):
    output = tmp_path_factory.mktemp("search")
    return search_evonorm(pictures, output=output, progress=False, **TINY), output


def judge(pictures, **settings):
    chosen = SearchSettings(**SMALL | SHORT | settings)
    return Judge(Images(pictures, 9), chosen, lambda stage: None)


@pytest.mark.slow
def test_a_stopped_search_resumes_to_the_same_file(pictures, finished, tmp_path, monkeypatch):
    fitness, measured = Judge.fitness, []

    def stopping(self, norm):
        measured.append(norm)
        if len(measured) == 6:
            raise KeyboardInterrupt
        return fitness(self, norm)

    monkeypatch.setattr(Judge, "fitness", stopping)
    state = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        search_evonorm(pictures, output=tmp_path, **TINY | {"candidates": 50})
    assert Search.load(tmp_path).winner is None
    search_evonorm(pictures, output=tmp_path, **TINY)
    assert (tmp_path / "search.json").read_text() == (finished[1] / "search.json").read_text()
    assert len(measured) == len(set(measured)) + 1  # only the stopped one is measured again
    assert torch.equal(torch.get_rng_state(), state)


def test_the_winner_is_a_layer(finished):
    search, output = finished
    assert any(candidate.parent is not None for candidate in search.candidates)
    assert vars(Search.load(output)) == vars(search)
    assert f"Winner: {search.winner}" in str(search)
    layer = normkit.create("evonorm", 4, graph=search.winner, num_groups=2)
    assert layer(torch.randn(2, 4, 3, 3)).isfinite().all()
    model = normkit.lab.ResNet(search.variant(search.winner), width=4)
    assert model.last.norm.graph == search.winner


@pytest.mark.slow
@pytest.mark.parametrize("anchor", ["resnet", "mobilenet", "efficientnet"])
def test_each_anchor_learns(pictures, anchor):
    trial = Trial(judge(pictures), anchor, "evonorm:num_groups=2", 0, 12)
    trial.train_until(12)
    assert trial.accuracy("validation") == 1


@pytest.mark.parametrize(
    ("graph", "settings", "reason"),
    [
        ("x/v0", {}, "not finite"),
        ("mean_nhw(x)", {}, "quality"),
        ("x*tanh(x)/mean_hw(x)", {"min_accuracy": 0, "learning_rate": 1e-30}, "stability"),
    ],
)
def test_rejection(pictures, graph, settings, reason):
    with pytest.raises(Rejected, match=reason):
        judge(pictures, max_gradient=100, **settings).fitness(f"evonorm:graph={graph}")


@pytest.mark.slow
def test_ascent_grows_the_gradient_of_a_stable_layer_without_rejecting_it(pictures):
    def length(steps):
        strict = judge(pictures, stability_steps=steps, max_gradient=100)
        trial = Trial(strict, "mobilenet", "evonorm:num_groups=2", 0, 1)  # smooth, unlike a ReLU
        trial._batches = itertools.repeat(next(trial._batches))
        trial.ascend()
        trial.loss().backward()
        return torch.nn.utils.get_total_norm([p.grad for p in trial.model.parameters()])

    assert length(8) > 1.1 * length(0)


def test_parents_come_from_the_pareto_front_of_the_window():
    fitnesses = [(1.0, 1.0), (0.9, 0.1), (0.5, 0.5), (0.4, 0.5), (0.1, 0.6), (0.5, 0.5)]
    assert pareto_front(fitnesses[1:]) == [0, 1, 3, 4]
    options = {"random_start": 1, "window": 5, "tournament_share": 1, "batch_statistics": False}
    graphs = [random_graph(SearchSettings(**options), Random(seed)) for seed in range(7)]
    history = [Candidate(g, fitness=f) for g, f in zip(graphs, fitnesses, strict=False)]
    history.append(Candidate(graphs[-1], rejected="quality"))
    children = [propose(history, SearchSettings(seed=seed, **options)) for seed in range(200)]
    assert {child.parent for child in children} == {None, 1, 2, 4, 5}
    assert 80 < sum(child.parent is None for child in children) < 120
    changed = [
        sum(a != b for a, b in zip(child.graph.nodes, graphs[child.parent].nodes, strict=True))
        for child in children
        if child.parent
    ]
    assert max(changed) == 2
    assert not any("nhw" in str(child.graph.nodes) for child in children)


def test_the_first_format_opens():
    search = Search.load(SAMPLE)
    assert search.winner == json.loads(SAMPLE.read_text())["winner"]
    assert normkit.create("evonorm", 32, graph=search.winner).graph == search.winner


@pytest.mark.parametrize(
    ("edit", "settings", "message"),
    [
        (str, {"steps": 4}, "steps was 3 and is now 4"),
        (str, {"candidates": 3}, "36 candidates already"),
        (lambda text: text.replace('"sha256": "', '"sha256": "0'), {}, "images are different"),
        (lambda text: text[:200], {}, "damaged"),
        (lambda text: text.replace('"nodes": [["', '"nodes": [["un'), {}, "damaged"),
        (lambda text: text.replace('version": 1', 'version": 2'), {}, "Upgrade"),
        (str, {"step": 4}, "Did you mean 'steps'"),
        (str, {"anchors": "vgg"}, "Unknown anchor"),
        (str, {"quality_steps": 9}, "must not exceed steps"),
        (str, {"device": "tpu"}, "Cannot run on device"),
    ],
)
def test_a_refusal_keeps_the_stored_search(pictures, finished, tmp_path, edit, settings, message):
    file = Path(shutil.copy(finished[1] / "search.json", tmp_path))
    file.write_text(text := edit(file.read_text()))
    with pytest.raises(NormkitError, match=message):
        search_evonorm(pictures, output=tmp_path, **TINY | settings)
    assert file.read_text() == text
