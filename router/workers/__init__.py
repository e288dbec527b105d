"""The fleet: who is in it, what each worker is, and whether it is well."""
