"""From an attacker's guesses to scores, intervals and a conclusion."""
