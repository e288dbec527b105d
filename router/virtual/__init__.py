"""Compares policies in virtual time: the router's real scheduler and index over simulated engines.

`runner` feeds a workload to one or more `replica`s, and carries each request's `legs` to the `engine`s of a
`fleet`. There are no sockets and no event loop, only calls scheduled on the `clock`.
"""
