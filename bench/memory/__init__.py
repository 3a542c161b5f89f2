"""What training takes in memory, through the torch classes. Every module here needs torch."""
