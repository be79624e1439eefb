"""Drawing the picture again, for inversion, FORA, FSHA and iDLG."""
