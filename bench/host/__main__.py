import sys

from bench.host.command import main

sys.exit(main())
