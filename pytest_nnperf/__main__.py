"""`python -m pytest_nnperf` is the `nnperf` command."""

import sys

from .cli import main

sys.exit(main())
