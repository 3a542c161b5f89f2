"""How anything is measured: the machine, the arrays, and timing side by side. It knows no scenario."""
