"""The scripts behind the figures in docs/. Run one from the repository's root: `python -m benchmarks.GROUP.NAME`."""
