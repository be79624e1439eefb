"""Where results are kept: each run in a folder of its own, and a copy in MLflow."""
