"""The kinds of node that expressions are made of. `base.py` says what each must answer."""
