"""Takes the caller's arrays in, and describes them for the other layers."""

# Pickles know them by this path.
from .descriptors import Masked as Masked
from .descriptors import Rows as Rows
