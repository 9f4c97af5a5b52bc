"""`python -m fsdp_backend.bench`: our collectives and the stock backend's, timed side by side."""
