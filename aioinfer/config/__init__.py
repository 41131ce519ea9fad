"""Every setting, documented once. The command line's flags are generated from these fields."""
