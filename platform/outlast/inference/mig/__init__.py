"""MIG slices: planning layouts, reading and changing them through NVML, and sharing slices among jobs."""
