"""The evidence that a defence destroys information, without which a failed attack earns it no credit."""
