"""How far a frame's pixels can be trusted."""

GOOD = 0
CONCEALED = 1  # the decoder gave a picture, but it or a picture it depends on is damaged
MISSING = 2  # the decoder gave no picture
