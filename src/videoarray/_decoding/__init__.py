"""From packets to pictures, through PyAV."""
