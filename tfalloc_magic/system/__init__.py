"""What the rest needs from Python, IPython and Linux. Nothing here knows of GPUs."""
