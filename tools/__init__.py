"""What the commands do with a model: check, inspect, profile, bench and quantize it."""
