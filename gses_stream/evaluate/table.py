"""Runs as Markdown tables that also line up in a terminal."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from gses_stream.distortions.catalogue import DISTORTIONS, HELD_OUT_DISTORTIONS
from gses_stream.distortions.record import SEVERITIES
from gses_stream.evaluate.estimates import Estimate, Quantity, changes, class_losses, estimates
from gses_stream.evaluate.scored import ScoredRun

Table = list[list[str]]
_ABSENT, _INTERVAL = "n/a", "95% interval"
_WORST_CLASSES = 5
_SIZES = {
    "stored": "the stored size",
    "working": "the working size (as shown, but at least 640 and at most as stored)",
    "output": "the size of the model's input, after any resize and crop",
}


def one_line(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _literal(text: str) -> str:
    """An underscore within a word marks nothing up, and neither does a colon that starts no link."""
    return re.sub(r"[\\`*\[\]<>|&~$!#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", one_line(text))


def figure(value: float | None, metric: str, sign: str = "") -> str:
    return _ABSENT if value is None else f"{value:{sign}z.{4 if metric == 'SSIM' else 2}f}"


def _mean_label(label: str, run: ScoredRun, scored: Sequence[str], usual: Sequence[str]) -> str:
    """A mean over fewer cells must not pass for the paper's."""
    count, whole = len(scored) * len(run.severities), len(usual) * len(SEVERITIES)
    return label if count == whole else f"{label} ({count} of {whole} cells)"


def mpc_label(run: ScoredRun) -> str:
    return _mean_label("mPC", run, run.distortions, DISTORTIONS)


class _Row(NamedTuple):
    label: str
    of: Quantity

    @property
    def is_summary(self) -> bool:
        return isinstance(self.of, str)

    def cells(self, estimate: Estimate | None, metric: str, sign: str = "") -> list[str]:
        """The value and its interval."""
        scale, kind = (100, "rPC") if self.of == "rPC" else (1, metric)
        value, low, high = (figure(each and scale * each, kind, sign) for each in estimate or [None] * 3)
        return [value, "" if low == _ABSENT else f"{low} to {high}"]


def _rows(run: ScoredRun) -> list[_Row]:
    rows = [_Row("clean", "clean"), *(_Row(_literal(name), [name]) for name in run.distortions)]
    rows += [_Row(mpc_label(run), "mPC"), _Row("rPC, %", "rPC")]
    rows += [_Row(_literal(f"{name} (held out)"), [name]) for name in run.held_out]
    label = _mean_label("held-out mean", run, run.held_out, HELD_OUT_DISTORTIONS)
    return rows + [_Row(label, "held_out")] * bool(run.held_out)


def _by_severity(run: ScoredRun, metric: str) -> Table:
    table = [[_literal(metric), *map(str, run.severities), "mean", _INTERVAL]]
    for row in _rows(run):
        own = None if row.is_summary else run.scores[next(iter(row.of))]
        cells = [figure(own[severity][metric], metric) if own else "" for severity in run.severities]
        table.append([row.label, *cells, *row.cells(estimates(run, row.of).get(metric), metric)])
    return table


def _by_run(runs: Sequence[ScoredRun], metric: str) -> list[Table]:
    """Every change is from the first run. Several get a table of their own, which keeps the lines short."""
    first, *others = runs
    labels = [[_literal(metric)], *([row.label] for row in _rows(first))]
    scores = [[cell for run in runs for cell in (_literal(run.name), _INTERVAL)]]
    titles = ["change"] if len(others) == 1 else [_literal(f"{run.name} - {first.name}") for run in others]
    moves = [[cell for title in titles for cell in (title, _INTERVAL)]]
    for row in _rows(first):
        pairs = [row.cells(estimates(run, row.of).get(metric), metric) for run in runs]
        scores.append([cell for value, interval in pairs for cell in (value, interval * row.is_summary)])
        moves.append(
            [cell for run in others for cell in row.cells(changes(first, run, row.of).get(metric), metric, "+")]
        )
    groups = [(labels, scores, moves)] if len(others) == 1 else [(labels, scores), (labels, moves)]
    return [[[*itertools.chain(*parts)] for parts in zip(*group, strict=True)] for group in groups]


def _by_class(runs: Sequence[ScoredRun]) -> Table:
    """Those with the greatest loss in any run."""
    losses, metric = [*map(class_losses, runs)], runs[0].metrics[0]
    ranked = sorted((item for each in losses for item in each.items()), key=lambda item: -item[1].loss)
    worst, title = [*dict(ranked)][:_WORST_CLASSES], f"classes that lose most {_literal(metric)}"
    if len(runs) == 1:
        rows = [[_literal(key[0]), *(figure(value, metric) for value in losses[0][key][1:])] for key in worst]
        return [[title, "clean", "distorted", "loss"], *rows]
    rows = [
        [_literal(key[0]), *(figure(own[key].loss if key in own else None, metric) for own in losses)] for key in worst
    ]
    return [[title, *(_literal(f"loss of {run.name}") for run in runs)], *rows]


def _lined_up(table: Table) -> str:
    """Without the columns of intervals that an earlier release's run leaves empty."""
    rows = [
        *zip(*(column for column in zip(*table, strict=True) if any(column[1:]) or column[0] != _INTERVAL), strict=True)
    ]
    first, *others = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in others)]
    lines = ([label.ljust(first), *map(str.rjust, cells, others)] for label, *cells in [rows[0], rule, *rows[1:]])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _protocol(run: ScoredRun) -> str:
    backend, size = str(run.settings.get("backend")), _SIZES.get(run.at, run.at)
    scored = f" Scored {_literal(str(run.convention))}." if run.convention else ""
    count = f"{run.images:,} image{'s' * (run.images > 1)}, " if run.images else ""
    return f'Run "{_literal(run.name)}": {count}{_literal(backend)} distortions at {_literal(size)}.{scored}'


def markdown(runs: Sequence[ScoredRun], note: str) -> str:
    first = runs[0]
    first.mean([])  # refuses an unfinished run
    by_metric = (_by_run(runs, metric) if len(runs) > 1 else [_by_severity(first, metric)] for metric in first.metrics)
    tables = [_lined_up(each) for each in [*itertools.chain(*by_metric), _by_class(runs)] if len(each) > 1]
    return "\n\n".join([" ".join([*map(_protocol, runs), _literal(note)]).rstrip(), *tables]) + "\n"
