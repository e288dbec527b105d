"""Prometheus and OpenTelemetry. They read the other parts, and no part reads them."""
