"""Pairs of degraded and clean images."""
