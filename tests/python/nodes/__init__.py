"""Groups that span test hosts."""
