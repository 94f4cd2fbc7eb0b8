"""Draw the README's picture with the package's own operators.

    python tools/readme_picture.py docs/picture.jpg

Both photos come with scikit-image under CC0: the cup is by Rachel Michetti, and the cat by Stefan van der Walt.
"""

import argparse
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

import gses_stream as gs
from gses_stream.drawing.sheet import contact_sheet
from gses_stream.drawing.tiles import Mark, Tile, drawn, load_font

WIDTH, HEIGHT = 285, 190
BOXES = {"cup": (0.28, 0.04, 0.69, 0.77), "spoon": (0.53, 0.15, 0.71, 0.83)}  # as shares of the sides


def main(out: Path) -> None:
    cup, cat = (
        np.array(Image.fromarray(getattr(skimage.data, name)()).resize((WIDTH, HEIGHT))) for name in ("coffee", "cat")
    )
    marks = [
        Mark(np.multiply(box, (WIDTH, HEIGHT) * 2).tolist(), name, number)
        for number, (name, box) in enumerate(BOXES.items())
    ]
    dark = cat // 4
    pictures = [
        ("A photo with boxes", cup, marks),
        ("gs.GSES, with motion blur", gs.GSES(distortions=["motion_blur"], severities=[3])(cup, seed=0), marks),
        ("gs.Distort, with motion blur", gs.Distort(distortions=["motion_blur"], severities=[3])(cup, seed=0), marks),
        ("A pair's clean target", cat, []),
        ("Its dark input", dark, []),
        ("gs.CopyBlend, with three large patches", gs.CopyBlend(p=1, patches=3, side=0.4)(dark, cat, seed=0), []),
    ]
    font = load_font()
    tiles = [drawn(Tile(caption, Image.fromarray(pixels), own), font) for caption, pixels, own in pictures]
    sheet = contact_sheet([tile._replace(marks=()) for tile in tiles], 3, font)  # without marks, it adds no legend
    sheet.save(out, quality=92, subsampling=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a JPEG file")
    main(parser.parse_args().out)
