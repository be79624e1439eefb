"""From a command line to a job: its config files, its overrides, its components and what it uses."""
