"""From users' images and arrays to the batches that a graph takes."""
