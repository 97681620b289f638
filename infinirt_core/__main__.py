import sys

from infinirt_core.cli import main

sys.exit(main())
