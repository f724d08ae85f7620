"""A Ray cluster for Ray Train. Each line of input adds a node, and is answered with the cluster's address."""

import sys

from ray.cluster_utils import Cluster

NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20, "dashboard_agent_listen_port": 0}
QUICK_DETECTION = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 200,
    "health_check_timeout_ms": 1000,
    "health_check_failure_threshold": 3,
    "worker_niceness": 0,
}

cluster = Cluster()
cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=QUICK_DETECTION, **NODE)
for _ in sys.stdin:
    cluster.add_node(wait=False, num_cpus=1, **NODE)
    print(f"address {cluster.address}", flush=True)
