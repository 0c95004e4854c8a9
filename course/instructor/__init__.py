"""Creates a student's copy. This directory reveals solutions, so it is never copied."""
