"""The array classes' front end: keys, nested parameters, `param_groups`, schedules and `opt.state`."""
