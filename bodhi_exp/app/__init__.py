"""The command line: the only package that uses Hydra or MLflow."""
