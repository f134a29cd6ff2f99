"""Choosing devices for launches: what things cost, `rt.auto`, and the bands of a split launch."""
