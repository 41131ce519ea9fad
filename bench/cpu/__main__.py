import sys

from bench.cpu.command import main

sys.exit(main())
