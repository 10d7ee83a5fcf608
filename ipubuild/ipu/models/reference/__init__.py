"""The FP32 evaluation of a graph, and all that is measured against it."""
