import gc

gc.set_threshold(100_000)  # as the command does, and before the large libraries load
