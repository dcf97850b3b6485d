"""Generation that skips layers: decoding, and preparing and certifying it for a run."""
