"""The seeded fault run: `make chaos`.

`plan` draws a trial from a seed, `runner` gives it processes, `program` is what each rank does,
and `verdict` judges the ranks' journals.
"""
