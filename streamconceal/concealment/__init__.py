"""Error concealment on NumPy arrays, independent of any codec or container."""

import os

# By default, torch's OpenMP threads spin at each barrier. Beside other processes, they then occupy the core
# that the awaited thread needs. OpenMP reads these variables when torch is imported.
if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="1000")
