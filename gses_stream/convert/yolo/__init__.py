"""Ultralytics' YOLO datasets."""
