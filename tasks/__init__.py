"""What is learned and how it is judged. Start reading at `losses.py`, then `trainer.py`."""
