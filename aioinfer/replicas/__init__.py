"""A replica is an engine and its ranks. With `-dp`, rank 0 routes requests to several."""
