"""What can be shown about the GPU's kernels without a GPU."""

import numpy as np
import pytest
from block_simulator import BlockSimulator
from every_kernel import KERNELS, VARIANTS
from scipy import special
from workloads import WORKLOADS, check

from gses_stream.kernels import draws
from gses_stream.kernels.language import Bytes, IntScratch, Kernel, barrier, lanes, rows, u8
from gses_stream.kernels.launches import Launches


def test_kernels_are_found_in_every_folder():
    folders = {each.function.__module__.split(".")[1] for each in KERNELS.values()}
    assert folders >= {"distortions", "kernels", "labels", "render"}


@pytest.mark.parametrize("name", VARIANTS)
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
    kernel, name = VARIANTS[name], name.partition("-")[0]
    assert gpu.build(kernel) == name
    (cubin,) = loaded
    assert cubin.startswith(b"\x7fELF")
    assert f".text.{name}".encode() in cubin


@pytest.mark.parametrize("name", WORKLOADS)
def test_blocks_of_threads_agree_with_the_cpu(name, monkeypatch):
    check(name, BlockSimulator(monkeypatch), 6)


def racing(values: Bytes, room: IntScratch) -> None:
    for _ in rows(1):
        for j in lanes(3):
            room[j] = 1
        barrier()
        for j in lanes(3):
            room[j] = room[2 - j]


def racing_blocks(values: Bytes, room: IntScratch) -> None:
    for j in lanes(3):
        values[j] = 1


def overrunning(values: Bytes, room: IntScratch) -> None:
    for _ in rows(1):
        for j in lanes(7):
            values[j] = 1


def overrunning_scratch(values: Bytes, room: IntScratch) -> None:
    for j in lanes(4):
        room[j] = 1


def reading_blanks(values: Bytes, room: IntScratch) -> None:
    for _ in rows(1):
        for j in lanes(6):
            values[j] += 1


def reading_an_earlier_row(values: Bytes, room: IntScratch, is_early: int) -> None:
    for j in lanes(3):
        room[j] = 1 if is_early else room[j]


def sharing_between_rows(values: Bytes, room: IntScratch, shared: Bytes) -> None:
    for _ in rows(1):
        for j in lanes(3):
            shared[j] = 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (racing, "race"),
        (racing_blocks, "race"),
        (sharing_between_rows, "race"),
        (overrunning, "outside"),
        (overrunning_scratch, "outside"),
        (reading_blanks, "never"),
        (reading_an_earlier_row, "never"),
    ],
)
def test_the_simulator_finds_faults(fault, message, monkeypatch):
    launches, chains = Launches(BlockSimulator(monkeypatch)), np.arange(3)
    more = {reading_an_earlier_row: [chains < 2], sharing_between_rows: [launches.temporary(3)]}.get(fault, [])
    launches.add(Kernel(fault), chains, launches.temporary(np.full(3, 6)), 3, *more)
    with pytest.raises(AssertionError, match=message):
        launches.run()


def overflowing(values: Bytes, large: int) -> None:
    values[0] = u8(large * large // 3)


def parting(values: Bytes, large: int) -> None:
    for _ in lanes(1):
        barrier()


@pytest.mark.parametrize(("fault", "message"), [(overflowing, "UBSan"), (parting, "different barriers")])
def test_the_stand_in_finds_faults(fault, message, host_cuda, monkeypatch):
    from gses_stream.kernels.gpu import Gpu

    monkeypatch.setitem(VARIANTS, fault.__name__, None)
    launches = Launches(Gpu(0))
    launches.add(Kernel(fault), 0, launches.temporary(1), 2**20)
    with pytest.raises(AssertionError, match=message):
        launches.run()


def test_the_stand_in_refuses_the_hosts_memory(host_cuda):
    from gses_stream.kernels.gpu import Gpu

    launches, values = Launches(Gpu(0)), np.zeros(1, np.int64)
    launches.add(KERNELS["mark_image"], 0, launches.existing(values), 1, 1, 1, 1)
    with pytest.raises(AssertionError, match="host's memory"):
        launches.run()


def test_normal_draws_follow_the_quantile_function():
    bits = np.arange(0, 2**16, 7)
    ours, exact = np.array([draws.normal(each) for each in bits]), special.ndtri((bits + 0.5) / 2**16)
    assert np.abs(ours - exact)[np.abs(exact) < 3].max() < 0.008
    assert np.abs(ours - exact).max() < 0.025
