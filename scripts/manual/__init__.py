"""The parts of the manual that are generated from the code. `mkdocs_hooks.py` hands them to MkDocs."""
