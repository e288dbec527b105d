"""`kvrouter doctor`. `examination` tests a fleet through a router of its own, `verdicts` turns what
happened into checks, and `report` prints them.
"""
