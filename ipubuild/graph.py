"""The public API for writing a graph that a rule names as `graph = "module:function"`."""

from ipubuild.ipu.compiler.graph.builder import GraphBuilder, Value
from ipubuild.ipu.compiler.graph.ir import Graph, Tensor

__all__ = ["Graph", "GraphBuilder", "Tensor", "Value"]
