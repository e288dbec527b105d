"""What the router records about itself: histograms, spans, named reasons and the log of failures."""
