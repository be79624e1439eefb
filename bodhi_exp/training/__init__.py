"""LoRA fine-tuning by one party or several, and the channel between them."""
