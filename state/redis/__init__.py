"""The store that replicas share. docs/redis.md describes its format and its rules."""
