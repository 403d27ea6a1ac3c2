"""A Ray cluster of two nodes on loopback. It prints its address; a line on stdin kills the second node."""

import os
import sys

from modelport.batch.cluster import without_api_server

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

from ray.cluster_utils import Cluster

cluster = Cluster()
node = {"num_cpus": 1, "object_store_memory": 100 << 20}
quick_to_notice = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 6,
}
try:
    with without_api_server():
        cluster.add_node(include_dashboard=False, _system_config=quick_to_notice, **node)
    second = cluster.add_node(**node)
    print(cluster.address, second.node_id, flush=True)
    if sys.stdin.readline():
        cluster.remove_node(second, allow_graceful=False)
        sys.stdin.read()
finally:
    cluster.shutdown()
