"""The store that replicas share. docs/redis-format.md has its format, and docs/design.md its rules."""
