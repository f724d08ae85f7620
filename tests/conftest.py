"""Settings that keep every test, and every process that it starts, on this machine."""

import os

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    RAY_USAGE_STATS_ENABLED="0",
)
for variable in ("PLATFORM_ADDRESS", "PLATFORM_HOME", "PLATFORM_TOKEN", "RAY_ADDRESS"):
    os.environ.pop(variable, None)
