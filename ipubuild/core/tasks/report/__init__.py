"""`report:T`: one offline HTML page about a target."""
