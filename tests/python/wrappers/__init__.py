"""Other people's wrappers and launchers, each run from its own package on our backend."""
