"""A Ray node on loopback with two CPUs, of which an actor holds one. It prints its address and its ray:// address."""

import os
import socket
import sys

from modelport.batch.cluster import without_api_server

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# With gRPC's fork handlers, Ray's proxy drops a few clients in a hundred, and takes 40 seconds to tell them.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

import ray
from ray.cluster_utils import Cluster


@ray.remote(num_cpus=1)
class Tenant:
    def has_moved_in(self):
        return True


with socket.create_server(("127.0.0.1", 0)) as unused:
    port = unused.getsockname()[1]
cluster = Cluster()
try:
    with without_api_server():
        cluster.add_node(
            include_dashboard=False, num_cpus=2, object_store_memory=100 << 20, ray_client_server_port=port
        )
    ray.init(cluster.address)
    tenant = Tenant.remote()
    ray.get(tenant.has_moved_in.remote())
    print(cluster.address, f"ray://127.0.0.1:{port}", flush=True)
    sys.stdin.read()
finally:
    ray.shutdown()
    cluster.shutdown()
