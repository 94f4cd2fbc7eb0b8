"""Intervals, differences and the classes that lose most, against ones worked out from each image's own result."""

import json
import shutil

import msgspec
import numpy as np
import pytest
import torch
from scipy.stats import bootstrap
from test_comparing import FROZEN, SHARDS, own_labels

import gses_stream as gs
from gses_stream.evaluate.resampling import RESAMPLES, resamples

GREYS = np.random.default_rng(0).integers(0, 256, 300)
LABELS = GREYS // 86
CELLS = {"distortions": ["brightness", "saturate", "contrast"], "severities": [1, 4], "progress": False}


@pytest.fixture(scope="module")
def greys(tmp_path_factory):
    examples = (gs.Example(np.full((32, 32, 3), grey, np.uint8), label=int(grey // 86)) for grey in GREYS)
    gs.write_shards(
        examples, folder := tmp_path_factory.mktemp("greys"), classes=["dark", "mid|dle", "light", "unseen"]
    )
    return folder


def scored(shards, step, **options):
    """The run, and a row for each pass with each image's score."""
    hits = []

    def predict(_, batch):
        guesses = ((255 * batch[0].mean((1, 2, 3))).round().long() // step).clamp(max=2)
        hits.extend((guesses == batch[1]).tolist())
        return guesses

    run = gs.robustness(torch.nn.Identity(), shards, predict=predict, name=str(step), **CELLS | options)
    return run, 100 * np.reshape(hits, (-1, len(GREYS)))


@pytest.fixture(scope="module")
def runs(greys):
    return scored(greys, 70), scored(greys, 73, batch_size=77)


def by_scipy(values):
    """Within the noise of other resamples, and the step that one image makes in a mean of two passes."""
    found = bootstrap([values], np.mean, method="percentile", random_state=np.random.default_rng(0))
    return pytest.approx([values.mean(), *found.confidence_interval], abs=0.3 * found.standard_error + 50 / len(values))


@pytest.mark.parametrize(
    ("of", "passes"), [("clean", [0]), ("mPC", [1, 2, 3, 4]), ("held_out", [5, 6]), (["brightness"], [1, 2])]
)
def test_intervals_are_scipys_and_differences_are_paired(runs, of, passes):
    (first, before), (second, after) = runs
    own, change = first.estimate(of)["top-1"], first.change_to(second, of)["top-1"]
    assert own == by_scipy(before[passes].mean(0))
    assert change == by_scipy((after - before)[passes].mean(0))
    assert 0 < change.high - change.low < 0.7 * (own.high - own.low)
    assert first.change_to(first, of) == {"top-1": (0, 0, 0)}


def test_a_restorers_metrics_have_intervals_and_it_has_no_classes(greys):
    options = CELLS | {"distortions": ["contrast"], "severities": [1], "task": "restoration", "batch_size": 60}
    metrics = {"grey": lambda _, clean: 255 * clean.mean()}
    run = gs.robustness(torch.nn.Identity(), gs.Dataset(greys)[:60], metrics=metrics, **options)
    assert run.estimate("clean")["grey"] == by_scipy(GREYS[:60]) and run.estimate("clean")["PSNR"] == (100, 100, 100)
    assert run.images == 60 and run.class_losses == [] and "classes" not in run.table()


def test_classes_are_ranked_by_their_loss(runs):
    run, hits = runs[0]
    means = {name: hits[:5, label == LABELS].mean(1) for label, name in enumerate(["dark", "mid|dle", "light"])}
    expected = {name: (each[0], each[1:].mean(), each[0] - each[1:].mean()) for name, each in means.items()}
    assert [each.name for each in run.class_losses] == sorted(expected, key=lambda name: -expected[name][2])
    assert all(each[1:] == pytest.approx(expected[each.name], abs=1e-4) for each in run.class_losses)
    assert len(msgspec.structs.replace(run, classes=["crane"] * 4).class_losses) == 3


def test_a_classifiers_losses_are_named_as_its_labels_are(greys):
    labels = gs.Labels(rename={"light": "pale"}, classes=["pale", "dark"])
    run = gs.robustness(torch.nn.Identity(), greys, predict=lambda _, batch: 0 * batch[1], labels=labels, **CELLS)
    assert {each.name: each.clean for each in run.class_losses} == {"pale": 100, "dark": 0}
    assert run.images == (LABELS != 1).sum()


def test_a_run_that_could_not_be_compared_is_not_scored(greys, runs):
    def attempt(**options):
        gs.robustness(torch.nn.Identity(), greys, predict=lambda *_: pytest.fail("it ran"), **CELLS | options)

    for options, message in [
        ({"comparable_to": [runs[0][0]], "seed": 1}, "cannot be compared: seed"),
        ({"comparable_to": runs[0][0]}, "must be a list of runs"),
        ({"despite": ["seed"]}, "is for the runs in"),
    ]:
        with pytest.raises(gs.OptionError, match=message):
            attempt(**options)


def test_a_detectors_classes_are_matched_by_name_between_runs(scenes):
    def blind_to_a_class(_, batch):
        calls.append(None)
        shifts = [99 * (each["labels"] == 2)[:, None] * (len(calls) % 2 == 0) for each in batch[1]]
        return [
            each | {"boxes": each["boxes"] + shift, "scores": torch.ones(len(shift))}
            for each, shift in zip(batch[1], shifts, strict=True)
        ]

    calls, options = [], CELLS | {"distortions": ["contrast"], "severities": [1], "batch_size": 99}
    first, second = (
        gs.robustness(torch.nn.Identity(), scenes.shards, predict=blind_to_a_class, labels=labels, **options)
        for labels in (gs.Labels(classes=["red", "green", "blue"]), gs.Labels(classes=["green", "blue", "red"]))
    )
    assert first.class_losses[0] == ("green", 100, 0, 100) and first.images == len(scenes.pixels)
    assert rows(first.table(second))["blue"] == ["0.00", "100.00"]


def rows(table):
    cells = ([cell.strip() for cell in line[2:-2].split(" | ")] for line in table.splitlines() if line[:1] == "|")
    return {label: rest for label, *rest in cells}


def test_the_tables_show_what_the_run_gives(runs):
    def shown(estimate, sign=""):
        return [
            "{:{sign}.2f}".format(*estimate, sign=sign),
            "{1:{sign}.2f} to {2:{sign}.2f}".format(*estimate, sign=sign),
        ]

    (first, _), (second, _) = runs
    alone, both, three = rows(first.table()), rows(first.table(second)), rows(first.table(second, first))
    for label, of in ("clean", "clean"), ("mPC (4 of 75 cells)", "mPC"), ("held-out mean (2 of 20 cells)", "held_out"):
        own, other = (shown(each.estimate(of)["top-1"]) for each in (first, second))
        change = shown(first.change_to(second, of)["top-1"], "+")
        assert (alone[label][-2:], both[label], three[label][:2]) == (own, own + other + change, change)
    assert first.held_out_mean == {"top-1": first.estimate("held_out")["top-1"].value}
    assert float(alone["rPC, %"][-2]) == pytest.approx(100 * first.estimate("rPC")["top-1"].value, abs=0.005)
    assert "300 images" in first.table() and "unseen" not in alone and r"mid\|dle" in alone


def test_a_run_without_the_held_out_distortions_is_compared_on_the_others(runs, greys):
    (first, _), (second, _) = runs
    without, _ = scored(greys, 70, distortions=["contrast", "brightness"])
    assert without.change_to(second)["top-1"] == pytest.approx(first.change_to(second)["top-1"])
    assert second.change_to(without, "held_out") == {}
    for table in without.table(second), second.table(without):
        assert "saturate" not in table and "are left out" in table


def test_what_cannot_be_estimated_is_refused(runs, greys):
    run = runs[0][0]
    for of, message in ("mpc", "unknown score 'mpc'"), (3, "unknown score 3"), (["fog"], "did not score 'fog'"):
        with pytest.raises(gs.OptionError, match=message):
            run.estimate(of)
    other = msgspec.structs.replace(run, settings=run.settings | {"seed": 1})
    with pytest.raises(gs.OptionError, match="seed is 0 against 1"):
        run.change_to(other)
    assert run.change_to(other, despite=["seed"])["top-1"] == (0, 0, 0)


def test_a_run_that_an_earlier_release_began_has_intervals_only_for_its_new_passes(runs, greys, tmp_path):
    whole = runs[0][0]
    saved = json.loads(whole.to_json())
    earlier = {
        name: each for name, each in saved.items() if name in json.loads((FROZEN / "pairs-0.3.0.json").read_text())
    }
    del earlier["scores"]["saturate"]
    (tmp_path / "robustness.json").write_text(json.dumps(earlier))
    run, _ = scored(greys, 70, out=tmp_path)
    assert run == gs.Robustness.load(tmp_path) and run.images == 300 and run.class_losses == []
    assert all(run.estimate(of) == whole.estimate(of) for of in ("clean", "held_out"))
    assert run.estimate() == {"top-1": (whole.mpc["top-1"], None, None)}
    assert run.change_to(whole) == {"top-1": (0, None, None)}
    assert "interval" not in gs.Robustness.load(FROZEN / "pairs-0.3.0.json").table()


def test_a_damaged_run_is_refused(runs, tmp_path):
    saved = json.loads(runs[0][0].to_json())
    saved["details"]["contrast"]["4"]["resampled"] = "AAAA"
    (tmp_path / "robustness.json").write_text(json.dumps(saved))
    with pytest.raises(gs.DataError, match="is damaged"):
        gs.Robustness.load(tmp_path)


def test_each_resample_has_as_many_images_as_the_set():
    for count in 1, 2, 97:
        weights = resamples(count)
        assert weights.shape == (count, 1 + RESAMPLES) and set(weights.sum(0)) == {count} and set(weights[:, 0]) == {1}
    assert weights[:, 1:].var() == pytest.approx(1, abs=0.04)


def some_boxes(_, batch):
    """Wrong in a way that depends on the labels alone, and so on no release's pixels."""
    return [
        each | {"boxes": each["boxes"] + place % 3, "scores": each["labels"] / (9 + place)}
        for place, each in enumerate(batch[1])
    ]


def some_labels(model, batch):
    return own_labels(model, batch).where(torch.arange(len(batch[1])) % 3 > 0, -1)


FROZEN_CELLS = {"distortions": ["contrast"], "severities": [1, 5], "progress": False, "device": "cpu"}
FROZEN_RUNS = {"figures": {"predict": some_boxes}, "classes": {"predict": some_labels, "size": 16}}


@pytest.mark.parametrize("name", FROZEN_RUNS)
def test_an_interrupted_run_of_0_6_carries_on_with_the_same_resamples(tmp_path, name):
    earlier = gs.Robustness.load(shutil.copy(FROZEN / f"{name}-0.6.0.json", tmp_path / "robustness.json"))
    assert earlier.missing == [("contrast", 5)]
    run = gs.robustness(torch.nn.Identity(), SHARDS / name, out=tmp_path, **FROZEN_CELLS | FROZEN_RUNS[name])
    for metric, clean in earlier.estimate("clean").items():
        assert run.estimate()[metric] == pytest.approx(clean)
        assert run.estimate("rPC")[metric] == pytest.approx((1, 1, 1))  # every pass is alike, on every resample
    _, low, high = run.estimate()[run.metrics[0]]
    assert high - low > 50 and run.class_losses and all(each.loss == 0 for each in run.class_losses)
