"""Servers under faults and under long traffic, checked against docs/reliability.md."""
