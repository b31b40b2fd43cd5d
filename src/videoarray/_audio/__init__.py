"""The sound of a video: its packets, their samples, and their places on the frames' clock."""
