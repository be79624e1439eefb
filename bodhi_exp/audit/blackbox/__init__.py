"""Testing a mechanism as a black box, by a game in which its outputs must give its input away."""
