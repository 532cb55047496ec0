"""`python -m sweepfleet`."""

import sys

from sweepfleet.cli import main

sys.exit(main())
