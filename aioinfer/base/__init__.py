"""Progress, units and fair sharing, which every layer may use. None of it knows about models."""
