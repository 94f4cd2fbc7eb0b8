"""Runs CUDA source on the host, under UBSan. Blocks run in turn, and a block's threads are fibres."""

import ctypes
import functools
import hashlib
import os
import subprocess
import threading
from pathlib import Path

import numpy as np

_CACHE = Path(__file__).parents[2] / ".pytest_cache" / "host_kernels"
_FLAGS = "-x", "c++", "-O1", "-shared", "-fPIC", "-w", "-fcf-protection=none"
_SANITISED = "-fsanitize=undefined,float-cast-overflow"
_SHARED = """
struct Index { unsigned x, y, z; };
typedef long long Word;
typedef void Entry(Word, Word, Word, Word, Word, Word, Word);
extern "C" { extern Index threadIdx, blockIdx, blockDim, gridDim; void __syncthreads(); }
"""
# It includes no header, which would take longer to compile than the kernel.
_PRELUDE = """
#define __device__ static
#define __global__
#define NAN __builtin_nanf("")
template <class T> static T min(T a, T b) { return b < a ? b : a; }
template <class T> static T max(T a, T b) { return a < b ? b : a; }
template <class T> static bool isnan(T a) { return a != a; }
static float sqrt(float a) { return __builtin_sqrtf(a); }
static double sqrt(double a) { return __builtin_sqrt(a); }
template <class T> static T _floor_divide(T a, T b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
"""
_SCHEDULER = """
#include <ucontext.h>
enum { MOST = 1024, STACK = 1 << 17 };
static char stacks[MOST][STACK];
static void *places[MOST + 1][5];  // the last is the scheduler's
static bool begun[MOST];
static Entry *entry;
static Word *words;
static unsigned ended, undefined;

// Unlike swapcontext, these make no system call.
__attribute__((noinline)) static void jump(int to) { __builtin_longjmp(places[to], 1); }
__attribute__((noinline)) static void swap(int from, int to) { if (!__builtin_setjmp(places[from])) jump(to); }

static void fibre() {
  for (;; ended++, __syncthreads()) entry(words[0], words[1], words[2], words[3], words[4], words[5], words[6]);
}

__attribute__((noinline)) static void begin(int thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = STACK - 64 * (thread % 64);  // or all would share the same lines of the cache
  makecontext(&context, fibre, 0);
  if (!__builtin_setjmp(places[MOST])) setcontext(&context);
}

extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads() { swap(threadIdx.x, MOST); }
void __ubsan_on_report() { undefined++; }

int launch(Entry *kernel, Word *arguments, unsigned across, unsigned down, unsigned threads, int backwards) {
  entry = kernel, words = arguments, undefined = 0, gridDim = {across, down, 1}, blockDim = {threads, 1, 1};
  for (unsigned turn = 0; turn < across * down; turn++) {
    unsigned block = backwards ? across * down - 1 - turn : turn;
    blockIdx = {block % across, block / across, 0};
    for (ended = 0; !ended;)
      for (unsigned each = 0; each < threads; each++) {
        unsigned thread = threadIdx.x = backwards ? threads - 1 - each : each;
        if (begun[thread]) swap(MOST, thread);
        else begun[thread] = true, begin(thread);
      }
    if (ended < threads) {
      for (bool &each : begun) each = false;
      return 1;
    }
  }
  return undefined ? 2 : 0;
}
}
"""
_FAULTS = {1: "its threads passed different barriers", 2: "UBSan reported undefined behaviour on standard error"}


def _library(source, *flags):
    flags = *_FLAGS, *flags
    path = _CACHE / f"{hashlib.sha256(repr((flags, source)).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        built = subprocess.run(["g++", *flags, "-", "-o", partial], input=source, text=True, capture_output=True)
        assert not built.returncode, built.stderr
        partial.replace(path)
    return str(path)


@functools.cache
def _scheduler():
    """It holds the GIL, so launches never overlap. It is loaded before UBSan, whose hook it then replaces."""
    return ctypes.PyDLL(_library(_SHARED + _SCHEDULER), ctypes.RTLD_GLOBAL).launch


def load(source, name):
    """A function of a grid, a block, seven words, and whether blocks and threads take their turns backwards."""
    scheduler, source = _scheduler(), source.replace('#include "cupy/float16.cuh"', "")
    entry = ctypes.CDLL(_library(_SHARED + _PRELUDE + source, _SANITISED))[name]

    def launch(grid, block, arguments, backwards=False):
        # CuPy passes a Python int as 64 bits, and a NumPy scalar at its own width.
        assert len(arguments) == 7 and {type(each) for each in arguments} <= {int, np.int64}
        assert type(grid) is type(block) is tuple and grid[2:] == (1,) and block[1:] == (1, 1)
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < block[0] <= 1024
        fault = scheduler(entry, (ctypes.c_int64 * 7)(*arguments), *map(int, grid[:2]), block[0], backwards)
        assert not fault, f"{name}: {_FAULTS[fault]}"

    return launch
