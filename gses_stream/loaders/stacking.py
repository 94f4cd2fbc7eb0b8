"""Whether whole images can share a batch. Padding them would silently change a model's scores."""

from gses_stream.augment.flip import QuarterTurn
from gses_stream.errors import OptionError
from gses_stream.store.mixture import Mixture


def check_stackable(data: Mixture, turn: QuarterTurn | None) -> None:
    sizes: set[tuple[int, int]] = set()
    for numbers in data.scan():
        rows = data.rows(numbers, 1)["aligned"] if data.side_count > 1 else data.rows(numbers)
        heights, widths = rows["height"], rows["width"]
        sizes |= {(heights.min(), widths.min()), (heights.max(), widths.max())}
    if len(sizes | {(width, height) for height, width in sizes if turn and turn.p}) > 1:
        reason = "differ in size" if len(sizes) > 1 else "differ in size once turned"
        raise OptionError(f"the images {reason}, so they cannot be stacked; pass batch_size=1, or size= for crops")
