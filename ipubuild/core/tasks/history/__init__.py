"""What a target was at earlier commits: `history:T` reads the locks, and `bisect:T` builds."""
