"""Adapters between the engine and the compiler. A stage is keyed on its module, so each has its own."""
