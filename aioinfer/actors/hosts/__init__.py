"""One model over several hosts: host 0 has the `Cluster`, and each of the others a `Follower`."""
