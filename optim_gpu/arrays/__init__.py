"""Takes the caller's arrays in, and describes them for the other layers."""

from .descriptors import Rows as Rows  # Pickles know it by this path.
