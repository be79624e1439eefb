"""Messages as a server holds them, and what it does to undo a defence."""
