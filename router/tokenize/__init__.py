"""From a request to the token ids that the engine will see."""
