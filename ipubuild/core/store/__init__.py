"""Digests, blobs, records and their lifetimes. It knows nothing of stages."""
