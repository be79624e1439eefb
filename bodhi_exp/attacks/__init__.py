"""Attacks on the project's own models and recordings, one a file.

In each, the class is the referee: it knows the truth and scores. The attacker is a plain function, whose
arguments are all that its threat model allows.
"""
