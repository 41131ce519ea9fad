"""One rank's part of the KV cache's tier on disk. `engine/kv_cache/disk/` says what it does."""
