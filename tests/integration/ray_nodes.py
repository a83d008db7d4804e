"""Starts two Ray nodes on loopback, and prints their address. A line on stdin kills the second."""

import os
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

FAST_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


def add_node(name, **options):
    os.environ["TMPDIR"] = str(Path(name).resolve())
    Path(name).mkdir()
    return cluster.add_node(num_cpus=1, num_gpus=0, node_ip_address="127.0.0.1", **options)


cluster = Cluster()
try:
    add_node("node1", include_dashboard=False, no_monitor=True, _system_config=FAST_HEALTH_CHECKS)
    second = add_node("node2")
    print("address", cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(second, allow_graceful=False)
finally:
    cluster.shutdown()
