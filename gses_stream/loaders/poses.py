"""How many keypoints each class has, and which of them trade places in a mirror."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gses_stream.errors import OptionError

_WORDS = re.compile(r"left|right|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def _order_by_names(names: Sequence[object]) -> list[int] | None:
    """None unless some names have a side, and each of those has its counterpart."""
    spelled = [[word.lower() for word in _WORDS.findall(str(name))] for name in names]
    places = {"_".join(words): place for place, words in enumerate(spelled)}
    if len(places) < len(names):
        return None
    order = []
    for (name, place), words in zip(places.items(), spelled, strict=True):
        other = "_".join(_OTHER_SIDE.get(word, word) for word in words)
        if other == name:  # perhaps "lhip" or "earl"
            guesses = _OTHER_SIDE.get(name[:1], "?") + name[1:], name[:-1] + _OTHER_SIDE.get(name[-1:], "?")
            order.append(next((places[guess] for guess in guesses if guess in places), place))
        elif other in places:
            order.append(places[other])
        else:
            return None
    return order if len(order) == 1 or order != sorted(order) else None


def is_mirror_order(order: object, count: int) -> bool:
    """Mirroring twice must put each keypoint back."""
    if not isinstance(order, Sequence) or not all(type(place) is int for place in order):
        return False
    return sorted(order) == list(range(count)) and all(order[order[place]] == place for place in range(count))


def mirror_orders(
    classes: Sequence[dict[str, Any]], counts: Sequence[int], given: Sequence[int] | None
) -> NDArray[np.intp]:
    """For each class, the keypoint that takes each one's place."""
    orders = np.tile(np.arange(max(counts)), (len(classes), 1))
    for row, category, count in zip(orders, classes, counts, strict=True):
        if not count:
            continue
        order = given or category.get("flip_idx") or _order_by_names(category.get("keypoints") or range(count))
        if order is None:
            raise OptionError(
                f"the keypoints of {category['name']!r} have no flip_idx, and their names do not pair left with "
                "right, so a flip could mislabel them; pass labels=gs.Labels(flip_idx=[...]), or leave out the flips"
            )
        if not is_mirror_order(order, count):
            raise OptionError(
                f"flip_idx must pair up the {count} keypoints of {category['name']!r}, numbered from 0, not {order!r}"
            )
        row[:count] = order
    return orders
