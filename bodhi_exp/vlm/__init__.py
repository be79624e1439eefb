"""Vision-language models behind one interface, and the scoring of their answers."""
