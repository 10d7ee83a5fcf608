"""Imports ONNX files. `importer.py` has the steps in order, and docs/onnx.md says what they do."""
