"""The one way to compare clients: a table over seeds, a ranking, a plot and a page."""
