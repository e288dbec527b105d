"""What we do: take a request, choose its workers and relay the answer."""
