"""A stage's key: the manifest, and the digests of the files, code and libraries in it."""
