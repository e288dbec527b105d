"""Seeded workloads, the stages that limit them, and the files that describe them."""
