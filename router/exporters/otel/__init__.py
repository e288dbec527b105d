"""Export over OTLP. Only `export` can be imported without the `otel` extra."""
