"""What can be shown about the GPU kernels without a GPU."""

import importlib
import pkgutil

import numpy as np
import pytest
from block_simulator import BlockSimulator
from scipy import special

import gses_stream as gs
from gses_stream import augment, distortions
from gses_stream.augment import geometry, interleaving
from gses_stream.augment.mutation import Mutation
from gses_stream.distortions import SAMPLERS, VERSIONS
from gses_stream.frames import Orientation
from gses_stream.kernels import draws
from gses_stream.kernels.cpu import CPU
from gses_stream.kernels.language import Bytes, Kernel, Levels, lanes

KERNELS = {
    name: value
    for package in (augment, distortions)
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    for name, value in vars(importlib.import_module(module.name)).items()
    if isinstance(value, Kernel)
}
DEEP, FLOATS = np.empty(0, np.uint16), np.empty(0, np.float32)
KERNELS |= {f"{name}, 16 bits": each.for_levels_of(DEEP) for name, each in KERNELS.items() if Levels in each.parameters}
KERNELS |= {f"{name}, floats": KERNELS[name].for_levels_of(FLOATS) for name in ("write_planes", "write_stack")}


@pytest.mark.parametrize("name", KERNELS)
def test_compiles_to_a_cubin(name, monkeypatch):
    """Follows CuPy's own path up to the point where it would load the cubin into a driver."""
    from cupy.cuda import compiler

    from gses_stream.kernels import gpu

    loaded = []

    class Module(compiler.function.Module):
        def load(self, cubin):
            loaded.append(cubin)

        def _set_mapping(self, mapping):
            pass

        def get_function(self, function_name):
            return function_name

    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    monkeypatch.setattr(compiler, "_get_arch", lambda: "90")
    monkeypatch.setattr(compiler, "_get_arch_for_options_for_nvrtc", lambda arch=None: ("-arch=sm_90", "cubin"))
    monkeypatch.setattr(compiler.function, "Module", Module)
    kernel, name = KERNELS[name], name.partition(",")[0]
    assert gpu.build(kernel) == name
    (cubin,) = loaded
    assert cubin.startswith(b"\x7fELF")
    assert f".text.{name}".encode() in cubin


@pytest.mark.parametrize("name", gs.DISTORTIONS)
@pytest.mark.parametrize(("height", "width", "severity"), [(1, 1, 5), (2, 7, 4), (7, 1, 2), (9, 6, 1), (4, 5, 3)])
def test_blocks_of_threads_agree_with_the_cpu(name, height, width, severity):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    mutation, simulator = Mutation(name, severity, 0.75, 1.0, key=5), BlockSimulator()
    result = mutation.apply(simulator, image)
    assert simulator.fully_written(result)
    assert np.abs(result.astype(int) - mutation.apply(CPU, image)).max() <= 1


@pytest.mark.parametrize("name", [name for name in VERSIONS if VERSIONS[name] is not SAMPLERS[name]])
@pytest.mark.parametrize(
    ("height", "width", "severity"), [(1, 1, 5), (2, 7, 4), (7, 1, 2), (9, 6, 1), (8, 7, 3), (1, 261, 1)]
)
def test_blocks_of_threads_make_the_cpus_versions(name, height, width, severity):
    image, simulator = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8), BlockSimulator()
    result = VERSIONS[name](simulator, image, severity, 2**63 + width)
    assert simulator.fully_written(result)
    assert np.abs(result.astype(int) - VERSIONS[name](CPU, image, severity, 2**63 + width)).max() <= 1


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(("height", "width", "size"), [(1, 1, 4), (5, 8, 8), (9, 4, 5), (3, 5, 11)])
@pytest.mark.parametrize("mirrored", [False, True])
def test_blocks_of_threads_place_images_as_the_cpu_does(dtype, height, width, size, mirrored):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    placement, simulator = geometry.letterbox(height, width, size, mirrored), BlockSimulator()
    canvas, expected = simulator.xp.empty(3 * size * size, dtype), np.empty(3 * size * size, dtype)
    geometry.place(simulator, image, placement, canvas)
    geometry.place(CPU, image, placement, expected)
    assert simulator.fully_written(canvas)
    assert np.abs(canvas.astype(float) - expected).max() <= (1 if dtype is np.uint8 else 1.01 / 255)


@pytest.mark.parametrize("exif", range(1, 9))
@pytest.mark.parametrize("shape", [(4, 5, 3), (1, 3, 3), (3, 1, 3)])
def test_blocks_of_threads_turn_and_interleave_as_numpy_does(exif, shape):
    image, orientation = np.random.default_rng(0).integers(0, 2**16, shape, np.uint16), Orientation.of_exif(exif)
    for device in (BlockSimulator(), CPU):
        np.testing.assert_array_equal(interleaving.reoriented(orientation, device, image), orientation.view(image))
        np.testing.assert_array_equal(interleaving.interleaved(device, image.transpose(2, 0, 1).copy()), image)


def racing(values: Bytes) -> None:
    for j in lanes(3):
        values[j] = 1
    for j in lanes(3):
        values[3 + j] = values[2 - j]


def overrunning(values: Bytes) -> None:
    for j in lanes(7):
        values[j] = 1


def reading_blanks(values: Bytes) -> None:
    for j in lanes(6):
        values[j] += 1


@pytest.mark.parametrize(("fault", "message"), [(racing, "race"), (overrunning, "outside"), (reading_blanks, "never")])
def test_the_simulator_finds_faults(fault, message):
    simulator = BlockSimulator()
    values = np.zeros(6, np.uint8) if fault is racing else simulator.xp.empty(6, np.uint8)
    with pytest.raises(AssertionError, match=message):
        simulator.run(Kernel(fault), 1, values)


def test_a_wrong_array_never_reaches_compiled_code():
    for wrong in (np.zeros(6, np.int32), np.zeros(12, np.uint8)[::2]):
        with pytest.raises(TypeError, match="contiguous uint8"):
            CPU.run(Kernel(overrunning), 1, wrong)


def test_normal_draws_follow_the_quantile_function():
    bits = np.arange(0, 2**16, 7)
    ours, exact = np.array([draws.normal(each) for each in bits]), special.ndtri((bits + 0.5) / 2**16)
    assert np.abs(ours - exact)[np.abs(exact) < 3].max() < 0.008
    assert np.abs(ours - exact).max() < 0.025
