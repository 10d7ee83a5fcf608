"""The graph level: what a network computes, with no word of tiles or precision."""
