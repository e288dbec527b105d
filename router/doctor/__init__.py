"""`kvrouter doctor`: a private router observes a fleet, and synchronous code judges what it saw."""
