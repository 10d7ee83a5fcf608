"""Plan search, as pure functions: what to try, what it might cost, and what has been tried."""
