"""The one import name. Its subpackages are links to the folders at the top of the repository."""
