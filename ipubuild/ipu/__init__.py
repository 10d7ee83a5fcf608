"""The compiler and the simulator for the IPU21. They use the core as any other compiler could."""

VARIANTS = ("recipe", "state", "mapping")  # The variables by which a build can depart from rules/.
