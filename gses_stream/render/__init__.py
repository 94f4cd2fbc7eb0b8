"""Scenes, and the launches that paint them."""
