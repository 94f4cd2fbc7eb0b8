"""Adapters for trainers. Each module imports its own trainer, and this one imports none."""
