"""HTTP to the engines, and their replies on the way back."""
