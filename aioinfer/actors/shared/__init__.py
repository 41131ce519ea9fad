"""Ranks of several models in one process for each GPU.

A process belongs to its device for the server's life, and ranks come and go in it as its tenants.
Rank 0's process holds every model's leader, and reaches each device over one ordered stream. All
devices therefore see work in the same order, and the collectives of two models cannot deadlock.

| File | Runs in | Job |
|---|---|---|
| `group.py` | rank 0 | One replica's ranks, as its leader holds them |
| `devices.py` | rank 0 | Starts and watches the devices' processes, and carries messages |
| `tenants.py` | each device's process | Admits and dismisses ranks |
| `shared_rank.py` | each device's process | A rank that works only in its turn |
| `device_queue.py` | each device's process | Whose turn it is |
"""
