"""Linear classifiers of messages, for attribute inference and for what the features are still good for."""
