"""Runs kernels as plain Python with a GPU's blocks and threads, and watches every memory access.

It fails on an index out of bounds, a read of memory that nothing wrote, and a race: two threads
at one address, one of them writing, with no barrier between them.
"""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from gses_stream.kernels import language
from gses_stream.kernels.device import Device

BLOCKS, THREADS = 2, 3
here = threading.local()


class Memory:
    def __init__(self, array, written):
        self.values, self.written = array.reshape(-1), written
        self.accesses = {}

    def touch(self, index, writes):
        assert 0 <= index < len(self.values), f"index {index} is outside an array of {len(self.values)}"
        mine = (here.block, here.thread, here.phase, writes)
        earlier = self.accesses.setdefault(index, set())
        earlier.add(mine)
        for block, thread, phase, wrote in tuple(earlier):
            unordered = block != here.block or (thread != here.thread and phase == here.phase)
            assert not (unordered and (writes or wrote)), f"a race at index {index}"


class Pointer:
    def __init__(self, memory, offset=0):
        self.memory, self.offset = memory, offset

    def __getitem__(self, index):
        place = self.offset + int(index)
        self.memory.touch(place, writes=False)
        assert self.memory.written is None or self.memory.written[place], f"index {place} was never written"
        return self.memory.values[place]

    def __setitem__(self, index, value):
        place = self.offset + int(index)
        self.memory.touch(place, writes=True)
        self.memory.values[place] = value
        if self.memory.written is not None:
            self.memory.written[place] = True


def barrier():
    here.barrier.wait()
    here.phase += 1


PRIMITIVES = {
    language.rows: lambda count: range(here.block, count, here.blocks),
    language.lanes: lambda count: range(here.thread, count, THREADS),
    language.worker: lambda: here.block,
    language.barrier: barrier,
    language.at: lambda pointer, offset: Pointer(pointer.memory, pointer.offset + int(offset)),
    language.sqrt: np.sqrt,
}


@functools.cache
def simulated(function):
    return language.rebind(function, PRIMITIVES, simulated)


class BlockSimulator(Device):
    is_gpu = True

    def __init__(self):
        super().__init__()
        self._blank = {}
        self.xp = SimpleNamespace(**vars(np) | {"empty": self._empty})
        self.xp.empty_like = lambda array: self._empty(array.shape, array.dtype)

    def _empty(self, shape, dtype):
        array = np.zeros(shape, dtype)
        self._blank[id(array)] = array, np.zeros(array.size, bool)
        return array

    def fully_written(self, array):
        return self._blank[id(array)][1].all()

    def finish(self):
        pass

    def _workers(self, row_count):
        return min(row_count, BLOCKS)

    def _argument(self, parameter, value):
        if isinstance(value, np.ndarray):
            return Pointer(Memory(value, self._blank.get(id(value), (None, None))[1]))
        return {int: int, float: np.float32, language.Key: np.uint64}[parameter](value)

    def _prepare(self, kernel):
        def launch(row_count, args):
            arguments = [self._argument(*pair) for pair in zip(kernel.parameters, args, strict=True)]

            def run(block, thread, meeting):
                vars(here).update(block=block, blocks=self._workers(row_count), thread=thread, phase=0, barrier=meeting)
                try:
                    with np.errstate(over="ignore"):
                        simulated(kernel.function)(*arguments)
                except threading.BrokenBarrierError:
                    return None
                except BaseException:
                    meeting.abort()
                    raise
                return here.phase

            for block in range(self._workers(row_count)):
                meeting = threading.Barrier(THREADS, timeout=60)
                with ThreadPoolExecutor(THREADS) as pool:
                    phases = set(pool.map(run, [block] * THREADS, range(THREADS), [meeting] * THREADS))
                assert None not in phases and len(phases) == 1, "the threads passed different barriers"

        return launch
