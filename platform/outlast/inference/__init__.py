"""Inference jobs: services on Ray Serve (`serving`), and the MIG slices that small models run on (`mig`)."""
