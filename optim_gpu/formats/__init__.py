"""How weights and state are stored: as they are, rounded stochastically, compensated, or in int8."""
