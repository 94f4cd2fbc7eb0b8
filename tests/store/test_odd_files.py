"""Files that are odd but sound are kept and counted, and those that have lost pixels are refused."""

import io
import os
import struct
import tarfile
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pairs import noise, save
from PIL import Image, PngImagePlugin, UnidentifiedImageError
from scenes import Scenes
from test_images import CAT, pillow, through_shards

import gses_stream as gs
from gses_stream.store import decoding, jpeg

END = b"\xff\xd9"
JPEGS = {
    "baseline": pillow("RGB", "JPEG", quality=95),
    "grey": pillow("L", "JPEG", optimize=True),
    "CMYK": pillow("CMYK", "JPEG"),
    "progressive": pillow("RGB", "JPEG", progressive=True),
    "restarts": pillow("RGB", "JPEG", restart_marker_rows=1),
}
JUNK = (noise(50, 50) // 2).tobytes()
ENDINGS = {
    "245 zeros": (bytes(245) + END, "jpegs_with_stray_bytes"),
    "245 other bytes": (JUNK[:245] + END, "jpegs_with_stray_bytes"),
    "a block of zeros": (bytes(20_000) + END, "jpegs_with_stray_bytes"),
    "none": (b"", "jpegs_without_end_marker"),
    "half a marker": (END[:1], "jpegs_without_end_marker"),
    "only zeros": (bytes(300), "jpegs_without_end_marker"),
}
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def loaded(folder, device="cpu"):
    with gs.ClassificationLoader(folder, batch_size=1, train=False, device=device) as loader:
        return [np.round(255 * images[0].permute(1, 2, 0).cpu().numpy()) for images, _ in loader]


@pytest.mark.parametrize("storage", ["original", "tiles"])
@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_with_all_of_its_rows_gives_the_sound_files_pixels(tmp_path, kind, storage, device):
    files = [JPEGS[kind], *(JPEGS[kind][:-2] + ending for ending, _ in ENDINGS.values())]
    report = gs.write_shards(map(gs.Example, files), tmp_path, storage=storage)
    # The file that ends in zeros has both faults.
    assert (report.jpegs_with_stray_bytes, report.jpegs_without_end_marker, report.transcoded_images) == (4, 3, 0)
    assert gs.verify(tmp_path) == []
    sound, *others = loaded(tmp_path, device)
    assert [(each == sound).all() for each in others] == [True] * len(ENDINGS)


@pytest.mark.parametrize("ending", ENDINGS)
def test_another_tools_tar_is_copied_only_for_a_missing_end_marker(tmp_path, ending):
    content, count = JPEGS["baseline"][:-2] + ENDINGS[ending][0], ENDINGS[ending][1]
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, each in {"0.jpg": JPEGS["baseline"], "1.jpg": content}.items():
            member = tarfile.TarInfo(name)
            member.size = len(each)
            tar.addfile(member, io.BytesIO(each))
    before = (tmp_path / "a.tar").read_bytes()
    assert getattr(gs.convert("webdataset", tmp_path / "a.tar", tmp_path / "out"), count) == 1
    assert (tmp_path / "out/shard-000000.tar").is_symlink() == (count == "jpegs_with_stray_bytes")
    assert (tmp_path / "a.tar").read_bytes() == before and gs.verify(tmp_path / "out") == []
    np.testing.assert_array_equal(*loaded(tmp_path / "out"))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from([*JPEGS]), st.floats(0, 1), st.sampled_from([b"", bytes(5000), JUNK]))
def test_a_jpeg_that_is_cut_in_its_data_is_refused(kind, share, filler):
    content = JPEGS[kind]
    start = content.index(b"\xff\xda") + 20
    with pytest.raises((ValueError, OSError)) as caught:
        decoding.examine(content[: start + int(share * (len(content) - 40 - start))] + filler)
    assert not isinstance(caught.value, jpeg.NoEndMarkerError)


CUT = {
    "by one byte": JPEGS["baseline"][:-3],
    "and given an end marker": JPEGS["baseline"][:-300] + END,
    "and spliced, so that its last blocks are left over": JPEGS["baseline"][:900]
    + JUNK[:400]
    + JPEGS["baseline"][900:],
    "between two scans": JPEGS["progressive"].rpartition(b"\xff\xda")[0],
    "with blocks left over from an early scan": (JUNK[:400] + b"\xff\xc4").join(
        JPEGS["progressive"].rsplit(b"\xff\xc4", 1)
    ),
    "with more left over than any stray bytes": JPEGS["baseline"][:-2] + JUNK + END,
}


@pytest.mark.parametrize("how", CUT)
def test_a_cut_jpeg_stays_refused(tmp_path, how):
    with pytest.raises(gs.DataError, match=r"(?i)(premature end|extraneous).*--skip-damaged"):
        gs.write_shards([gs.Example(CUT[how])], tmp_path / "out")


@pytest.mark.parametrize("end", [END, b""])
@pytest.mark.parametrize("filler", [b"\0", b" "])
@pytest.mark.parametrize("kind", JPEGS)
def test_filler_in_place_of_a_jpegs_lost_data_is_not_taken_for_stray_bytes(kind, filler, end):
    content = JPEGS[kind]
    for cut in range(content.index(b"\xff\xda") + 20, len(content) - 40, 13):
        if b"\xff\xda" in content[cut - 14 : cut]:  # in a scan's header, and not its data
            continue
        with pytest.raises((ValueError, OSError)) as caught:
            decoding.examine(content[:cut] + filler * 20_000 + end)
        assert not isinstance(caught.value, jpeg.NoEndMarkerError)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


@pytest.mark.parametrize("storage", ["original", "tiles"])
@pytest.mark.parametrize(("kind", "megabytes", "at"), [(b"iCCP", 1.5, 33), (b"zTXt", 1.5, -12), (b"iCCP", 9, 33)])
def test_a_png_with_large_metadata(tmp_path, kind, megabytes, at, storage, device):
    png, note = pillow("RGB", "PNG"), chunk(kind, b"note\0\0" + zlib.compress(bytes(int(megabytes * 10**6)), 0))
    content = png[:at] + note + png[at:]
    report, stored, image = through_shards(tmp_path, content, device, storage=storage)
    assert report.pngs_with_large_metadata == 2 and gs.verify(tmp_path) == []
    assert (stored == content) == (storage == "original" and megabytes < 8)
    np.testing.assert_array_equal(image, CAT)


@pytest.mark.parametrize("storage", ["original", "tiles"])
@pytest.mark.parametrize("shape", [(32768, 1), (1, 32768)])
def test_the_narrowest_arrays(tmp_path, shape, storage, device):
    arrays = [noise(*shape), noise(*shape)[..., :1]]
    gs.write_shards(map(gs.Example, arrays), tmp_path, storage=storage)
    assert [(got == array).all() for got, array in zip(loaded(tmp_path, device), arrays, strict=True)] == [True, True]


def with_xmp(form):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    return pillow("RGB", form, xmp=XMP, pnginfo=text, tiffinfo={700: XMP}, lossless=True, quality=100, subsampling=0)


@pytest.mark.parametrize("storage", ["original", "tiles"])
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_orientation_only_in_xmp_turns_nothing(tmp_path, form, storage):
    assert Image.open(io.BytesIO(with_xmp(form))).getexif()[0x0112] == 6
    report, _, image = through_shards(tmp_path, with_xmp(form), "cpu", storage=storage)
    assert (report.ignored_xmp_orientations, report.assumed_orientations) == (2, 0)
    np.testing.assert_allclose(image, np.array(CAT, int), atol=4 * (form == "JPEG"))


def test_an_orientation_in_xmp_holds_if_the_declared_size_needs_it(tmp_path):
    scenes = Scenes(tmp_path).add("a.png", np.array(CAT), [], {"width": CAT.height, "height": CAT.width})
    (tmp_path / "a.png").write_bytes(with_xmp("PNG"))
    ((images, _),) = gs.DetectionLoader(scenes.convert().shards, batch_size=1, train=False, device="cpu")
    np.testing.assert_array_equal(np.round(255 * images[0].permute(1, 2, 0).numpy()), np.rot90(CAT, -1))


@pytest.mark.parametrize(
    ("start", "advice"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC format; save it as JPEG or PNG"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "HEIC format; save it as JPEG or PNG"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL format; save it as JPEG or PNG"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_format_that_cannot_be_read_gets_advice_whatever_its_name(tmp_path, start, advice):
    (tmp_path / "photo.jpg").write_bytes(start + JUNK)
    with pytest.raises(gs.DataError, match=f"photo.jpg .*{advice}"):
        gs.write_shards([gs.Example(tmp_path / "photo.jpg")], tmp_path / "out")


@pytest.mark.parametrize("content", [b"", b"no", JUNK], ids=["empty", "short", "junk"])
def test_a_file_that_is_no_image_does_not_make_ultralytics_install_a_package(content, monkeypatch):
    from ultralytics.utils import checks

    asked = []
    monkeypatch.setattr(checks, "check_requirements", asked.append)
    with pytest.raises(UnidentifiedImageError):
        decoding.examine(content)
    assert asked == []


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to(os.devnull)], ids=["pipe", "device"])
def test_a_special_file_is_named_and_never_read(tmp_path, make):
    save(tmp_path / "source/1.png", noise(8, 8))
    make(tmp_path / "source/2.png")
    with pytest.raises(gs.DataError, match=r"2\.png: it is a pipe, a device"):
        gs.convert("folders", tmp_path / "source", tmp_path / "out")
    assert len(gs.convert("folders", tmp_path / "source", tmp_path / "out", skip_damaged=True).manifest.skipped) == 1
