"""`python -m fsdp_backend.demo`: one FSDP2 training run on the stock backend, and one on ours."""
