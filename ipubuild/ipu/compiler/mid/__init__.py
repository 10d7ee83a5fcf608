"""The mid level: whole-device copies and computations on values that have a layout and owners."""
