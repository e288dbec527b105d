"""Policies compared in virtual time: the router's own scheduler and index over simulated engines."""
