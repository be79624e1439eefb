"""Reading what fine-tuning sends or keeps, for the text, span and membership attacks."""
