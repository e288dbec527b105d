"""Settings, from flags, variables and a YAML file."""
