"""Settings that must come before the large libraries load."""

import gc
import os

gc.set_threshold(100_000)  # as the command does
if "PYTEST_XDIST_WORKER" in os.environ:  # one core each, in the commands that tests start too
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
