"""One stored sample, as a user sees it. Each part is read when it is first asked for, for a run of samples at once."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from gses_stream.columns import bounds_of
from gses_stream.errors import SampleError
from gses_stream.frames import Orientation
from gses_stream.labels.truth import drawable
from gses_stream.store import decoding
from gses_stream.store.annotations import LOOSE, parsed
from gses_stream.store.fields import Descriptions, Texts
from gses_stream.store.mixture import Mixture
from gses_stream.store.reader import Rows
from gses_stream.store.records import Id
from gses_stream.store.runs import Numbers
from gses_stream.store.shapes import survey


class Run:
    def __init__(self, data: Mixture, numbers: Numbers) -> None:
        data.check_index()
        self.data, self.numbers = data, numbers

    @cached_property
    def rows(self) -> Rows:
        return self.data.rows(self.numbers)

    @cached_property
    def sizes(self) -> tuple[list[int], list[int]]:
        return self.rows["height"].tolist(), self.rows["width"].tolist()

    @cached_property
    def names(self) -> list[tuple[Id, str]]:
        return self.data.names(self.numbers)

    @cached_property
    def objects(self) -> Rows:
        return self.data.objects_of(self.numbers)[0]

    @cached_property
    def bounds(self) -> list[int]:
        return bounds_of(self.rows["objects"]["count"]).tolist()  # type: ignore[no-any-return]

    @cached_property
    def labels(self) -> list[str]:
        return [self.data.classes[label]["name"] for label in self.objects["label"].tolist()]

    @cached_property
    def identities(self) -> list[tuple[str, int]]:
        return self.data.identities(self.numbers)

    @cached_property
    def descriptions(self) -> Descriptions:
        return Descriptions(self.data, self.numbers)


class StoredSample:
    """One sample of a `gs.Dataset`, as `data[3]` or a loop gives it.

    Each attribute is read only when you ask for it. Sizes, boxes, masks and keypoints are in the pixels of `image`.
    """

    __slots__ = ("_place", "_run")

    def __init__(self, run: Run, place: int) -> None:
        self._run, self._place = run, place

    def __repr__(self) -> str:
        return f"<sample {self.position}: {self.source!r}, id {self.image_id!r}, {self.width} x {self.height}>"

    def __eq__(self, other: object) -> bool:
        """The same stored sample, from whichever selection."""
        return isinstance(other, StoredSample) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[str, int]:
        return self._run.identities[self._place]

    @property
    def position(self) -> int:
        """Its position in the `gs.Dataset` that it came from, counted from 0."""
        return int(self._run.numbers[self._place])

    @property
    def image_id(self) -> Id:
        """The id that the image had in the source, or that conversion gave it."""
        return self._run.names[self._place][0]

    @property
    def source(self) -> str:
        """The name of the file that it was converted from."""
        return self._run.names[self._place][1]

    @property
    def height(self) -> int:
        """The height of `image`, in pixels."""
        return self._run.sizes[0][self._place]

    @property
    def width(self) -> int:
        """The width of `image`, in pixels."""
        return self._run.sizes[1][self._place]

    @property
    def _objects(self) -> slice:
        """The index has a classified image's class as an object."""
        bounds, place = self._run.bounds, self._place
        return slice(bounds[place], bounds[place + (self._run.data.task == "detection")])

    @property
    def label(self) -> str | None:
        """The name of the image's class in a classification dataset, and otherwise `None`."""
        return self._run.labels[self._place] if self._run.data.task == "classification" else None

    @property
    def labels(self) -> list[str]:
        """The name of each object's class."""
        return self._run.labels[self._objects]

    @property
    def boxes(self) -> NDArray[np.float32]:
        """The objects' boxes: an [N, 4] array of left, top, right and bottom."""
        return self._run.objects["box"][self._objects].copy()

    @property
    def crowds(self) -> NDArray[np.bool_]:
        """Whether each object is a crowd region."""
        return self._run.objects["crowd"][self._objects].copy()

    @property
    def _annotations(self) -> Texts:
        return self._run.descriptions.annotation_lists[self._place] if self.labels else []

    @property
    def fields(self) -> dict[str, Any]:
        """Everything that the source says about the image, as a dict in the form of a COCO image entry."""
        return self._run.descriptions.image_entry(self._place)

    @property
    def annotations(self) -> list[dict[str, Any]]:
        """Everything that the source says about each object, as COCO annotations in the source image's pixels."""
        return [*map(LOOSE.decode, self._annotations)]

    @property
    def _labelled_size(self) -> tuple[int, int]:
        """The source's height and width, which `--max-side` may have stored smaller."""
        ((part, _, (own,)),) = self._run.data.parts([self.position])
        return self._run.data.datasets[part].labelled_size(int(own))

    def _unusable(self, place: int, reason: str) -> SampleError:
        return self._run.data.fault(self.position, f"its annotation {place} is unusable: {reason}")

    @property
    def masks(self) -> NDArray[np.bool_]:
        """The objects' masks: a bool array of shape [N, height, width]. An unusable mask raises `gs.DataError`."""
        annotations = parsed(self._annotations)
        height, width = self._labelled_size
        for place, reason in survey(annotations, (height, width)).mask_faults.items():
            raise self._unusable(place, reason)
        sides = (self.height, height), (self.width, width)
        # As in a loader, each pixel takes the value of the source's pixel under its centre.
        centres = np.ix_(*((2 * np.arange(own) + 1) * source // (2 * own) for own, source in sides))
        masks = np.empty((len(annotations), self.height, self.width), bool)
        for mask, annotation in zip(masks, annotations, strict=True):
            shape = drawable(annotation, {"height": height, "width": width})
            if isinstance(shape, list) or isinstance(shape["counts"], list):
                shape = coco_mask.merge(
                    coco_mask.frPyObjects(shape if isinstance(shape, list) else [shape], height, width)
                )
            mask[:] = coco_mask.decode(shape)[centres]
        return masks

    @property
    def keypoints(self) -> list[NDArray[np.float32]]:
        """For each object, a [K, 3] array with the x, y and visibility of its keypoints."""
        (height, width), points = self._labelled_size, []
        for place, annotation in enumerate(self.annotations):
            try:
                points.append(np.array(annotation.get("keypoints") or (), np.float32).reshape(-1, 3))
            except (TypeError, ValueError):
                raise self._unusable(place, "its keypoints are not numbers in threes") from None
        return [each * np.array([self.width / width, self.height / height, 1], np.float32) for each in points]

    def _pixels(self, side: int) -> decoding.Pixels:
        data, number = self._run.data, self.position
        ((part, _, own),) = data.parts([number])
        content = data.datasets[part].read_members(own, side=side)[0].tobytes()
        try:
            pixels = decoding.pixels(content, decoding.examine(content, to_the_end=False))
        except Exception as error:  # Pillow raises many kinds for a damaged file
            raise data.fault(number, error, side) from error
        colours = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)
        return Orientation.of_exif(int(data.rows([number], side)["orientation"][0])).view(colours).copy()

    @property
    def image(self) -> decoding.Pixels:
        """The pixels, as an RGB array in HWC order, turned the way up that the image was labelled.

        The type is uint8, or uint16 for a 16-bit image. The file is decoded again each time that this is read.
        """
        return self._pixels(0)

    @property
    def clean(self) -> decoding.Pixels | None:
        """The clean image of a pair, in the same form as `image`. It is `None` in other datasets."""
        return self._pixels(1) if self._run.data.side_count > 1 else None
