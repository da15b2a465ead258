"""One class for each kind of layer: full attention, windowed attention and recurrent. See base.py."""
