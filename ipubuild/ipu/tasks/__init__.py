"""What people do with a model target or a package, beyond building it."""
