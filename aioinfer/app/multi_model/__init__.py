"""Several models behind one port, with one process for each GPU.

| File | Job |
|---|---|
| `survey.py` | Reads what the machine has, and what a model needs |
| `placement.py` | Chooses each model's devices and the size of its KV cache, once |
| `managed.py` | One model: loads, sleeps, wakes and unloads it |
| `held_requests.py` | The requests that wait for one model |
| `arbiter.py` | Decides which models have the memory now |
| `catalog.py` | Starts them all, and adds, replaces and removes models |
"""
