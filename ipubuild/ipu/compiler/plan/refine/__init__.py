"""The passes from mid program to mid program."""
