"""The C sources of the tile kernels, and the toolchain that builds them."""
