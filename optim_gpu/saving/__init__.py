"""Checkpoints and configurations."""
