"""What must agree for a run to carry on from another, and for two runs to be set side by side."""

from typing import Any

from gses_stream.evaluate.scored import ScoredRun
from gses_stream.loaders import states

LABELS = "the labels' fingerprint"  # runs from before 0.4 lack it
ADJUSTED = "difficult or clipped objects"  # those runs scored such objects otherwise
# The loader's own settings and the clean score cover these, and their form differs between releases.
_DESCRIPTIVE = ("labels", "classes")
# How a model numbers its classes and takes its input is part of that model.
_OF_THE_MODEL = ("weights", "layers", "format", "output", "Labels.classes")


def _settings(run: ScoredRun) -> dict[str, Any]:
    settings = states.upgraded(run.settings) | {"at": run.at} | (run.convention._asdict() if run.convention else {})
    if "degrade" in settings:
        settings["degrade"] = states.completed(settings["degrade"])
    settings["augment"] = states.completed(settings.pop("operators"))
    return {name: each for name, each in settings.items() if name not in _DESCRIPTIVE}


def identity(run: ScoredRun) -> dict[str, Any]:
    cells = {"distortions": run.distortions + run.held_out, "severities": run.severities}
    return _settings(run) | cells | {"metrics": run.metrics}


def grid(run: ScoredRun) -> dict[str, Any]:
    """The rows and columns of its table that another run must have too."""
    cells = {"distortions": sorted(run.distortions or run.held_out), "severities": sorted(run.severities)}
    return cells | {"metrics": run.metrics}


def conditions(run: ScoredRun) -> dict[str, Any]:
    """All that decides a score, other than the model."""
    classes = run.settings.get("classes", run.settings.get("Labels.classes"))  # the first is absent before 0.4
    shared = {name: each for name, each in _settings(run).items() if name not in _OF_THE_MODEL}
    return shared | {"classes": classes and sorted(classes, key=str)}


def differences(first: dict[str, Any], second: dict[str, Any]) -> dict[str, str]:
    """By name. The labels' fingerprint counts as part of the dataset."""
    untelling = ADJUSTED if LABELS in first and LABELS in second else LABELS
    found: dict[str, str] = {}
    for name in first | second:
        if name != untelling and first.get(name) != second.get(name):
            text = f"{name} is {first.get(name)!r} against {second.get(name)!r}"
            found.setdefault("dataset" if name == LABELS else name, text)
    return found


def told(found: dict[str, str]) -> str:
    return "; ".join(found.values())
