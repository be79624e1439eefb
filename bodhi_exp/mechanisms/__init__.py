"""What a client does to its values: noise, correct and deliberately faulty, and any stage of a user's."""
