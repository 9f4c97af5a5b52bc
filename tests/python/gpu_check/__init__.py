"""`make gpu-check`: the most that ten minutes on a machine's GPUs can tell, on one page.

`steps` says what runs, `runner` bounds and records it, and `page` words the results. They need
only the standard library, since the first step builds the package.
"""
