"""Which prefixes a rank's cache holds."""
