"""The simulator. It knows a package and the chip, and nothing of the compiler."""
