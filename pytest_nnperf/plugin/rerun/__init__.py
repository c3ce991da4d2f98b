"""Running a test again in a worker, up to its call, in the working tree or in an old revision."""
