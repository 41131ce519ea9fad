"""Several hosts. A `Cluster` admits the hosts that join one, and each of those is a `Member`."""
