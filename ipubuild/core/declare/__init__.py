"""What users write: inputs, stages, commands and targets. Nothing here reads a file or runs anything."""
