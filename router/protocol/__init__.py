"""`apis` describes each client API, `body` reads requests, and `outputs` and `stream` read replies."""
