"""The engine beside Arc's code, at the 7B's size with seeded weights. See docs/performance.md."""
