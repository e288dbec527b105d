"""The interface for an engine's prompt rules, and the parts that the engines' rules share."""
