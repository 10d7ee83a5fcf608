"""`search:T`: its rounds, the files that it keeps, and where its candidates are compiled."""
