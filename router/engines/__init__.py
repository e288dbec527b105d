"""All that differs between engines and their releases. Start at `profile.py`."""
