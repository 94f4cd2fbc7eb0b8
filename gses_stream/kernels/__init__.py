"""Runs pixel logic, written once in Python, on the CPU through Numba and on a GPU through CuPy."""
