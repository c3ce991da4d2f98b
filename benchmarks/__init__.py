"""Scripts that show the speed and false-alarm figures. From the repository's root: python -m benchmarks.NAME"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
