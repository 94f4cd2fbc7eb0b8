"""Score against severity, with a panel for each distortion and a line for each run."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gses_stream import options
from gses_stream.errors import SetupError
from gses_stream.evaluate.scored import ScoredRun
from gses_stream.evaluate.table import figure, mpc_label, one_line

_COLUMNS = 5
_MARKERS = "osD^v"
_PLAIN_TEXT: Any = {"text.usetex": False, "text.parse_math": False, "axes.formatter.use_mathtext": False}


def _draw_metric(block: Any, runs: Sequence[ScoredRun], metric: str, shape: tuple[int, int]) -> None:
    first = runs[0]
    names, severities = first.distortions + first.held_out, sorted(first.severities)
    panels = block.subplots(*shape, sharey=True, squeeze=False).ravel()
    for panel, name in zip(panels, names, strict=False):
        for place, run in enumerate(runs):
            scores = [run.clean[metric], *(run.scores[name][severity][metric] for severity in severities)]
            panel.plot([0, *severities], scores, marker=_MARKERS[place % len(_MARKERS)], markersize=4)
        panel.set_title(one_line(name) + " (held out)" * (name in first.held_out), fontsize="medium")
        panel.set_xticks([0, *severities], ["clean", *map(str, severities)])
        panel.grid(alpha=0.3)
    for panel in panels[len(names) :]:
        panel.set_axis_off()
    labels = [
        f"{one_line(run.name)}: clean {figure(run.clean[metric], metric)}, "
        f"{mpc_label(run)} {figure(run.mpc.get(metric), metric)}" + (f"\n{run.convention}" if run.convention else "")
        for run in runs
    ]
    block.legend(panels[0].lines, labels, loc="outside upper center", frameon=False)
    block.supylabel(one_line(metric))


def format_of(file: Path) -> str:
    """It refuses a file that cannot be drawn here."""
    try:
        import matplotlib.backend_bases
    except ImportError as error:
        raise SetupError("The plot needs matplotlib. Run `pip install 'matplotlib>=3.10'`.") from error
    suffix = file.suffix.removeprefix(".").lower()
    return options.choice("file type", suffix, matplotlib.backend_bases.FigureCanvasBase.get_supported_filetypes())


def picture(runs: Sequence[ScoredRun], file: Path, note: str = "") -> bytes:
    """The file's contents. Without pyplot, no window opens and the user's figures and settings stay as they are."""
    file_format = format_of(file)
    import matplotlib
    from matplotlib.figure import Figure

    for run in runs:
        run.mean([])  # refuses an unfinished run
    metrics, count = runs[0].metrics, len(runs[0].distortions + runs[0].held_out)
    rows, columns = -(-count // _COLUMNS), min(count, _COLUMNS)
    with matplotlib.rc_context(_PLAIN_TEXT):
        size = (
            max(2.4 * columns, 7),
            (1.7 * rows + (0.5 if runs[0].convention else 0.3) * len(runs) + 0.4) * len(metrics),
        )
        sheet = Figure(size, layout="constrained")
        for block, metric in zip(sheet.subfigures(len(metrics), squeeze=False).ravel(), metrics, strict=True):
            _draw_metric(block, runs, metric, (rows, columns))
        if note:
            sheet.suptitle(one_line(note), fontsize="medium")
        sheet.savefig(content := io.BytesIO(), format=file_format, dpi=110)
    return content.getvalue()
