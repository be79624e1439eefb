"""Attacks on the project's own models and recordings, and on encoders that a user passes in.

Each attack has a file here, and the folders hold their parts. An attack's class sets up the experiment and scores the
attacker's guesses. The attacker is a plain function, whose arguments are all that its threat model allows.
"""
