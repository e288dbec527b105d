"""The requests and prefill work that are booked on a rank."""
