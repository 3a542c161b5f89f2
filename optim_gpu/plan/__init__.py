"""From checked layouts and options to a plan: the kernel variants and the passes of a step."""
