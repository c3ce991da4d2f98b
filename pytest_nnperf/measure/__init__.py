"""Running subjects: worker processes, clocks, paired rounds and profiles. It decides nothing."""
