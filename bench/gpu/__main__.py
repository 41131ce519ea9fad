import signal
import sys

from bench.gpu.command import main

# Leaving by an exception takes the running part along, though it is in a process group of its own.
for stop in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(stop, lambda number, frame: sys.exit(128 + number))
sys.exit(main())
