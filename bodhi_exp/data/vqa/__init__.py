"""Questions about images: the VQA benchmarks, and users' own tables."""
