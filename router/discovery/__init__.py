"""Workers that come and go by themselves: Kubernetes pods, and those of a config file that changes."""
