"""The HTTP server, request body and error replies, which the routes and the connectors both use."""
