"""One module for each KV connector. Each defines `CONNECTOR`, and its name is a value of `connector=`."""
