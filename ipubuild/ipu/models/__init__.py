"""Checkpoints, images, graph builders and the FP32 reference."""
