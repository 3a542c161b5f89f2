"""What is measured. catalogue.py lists it all."""
