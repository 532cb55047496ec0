"""What is written of a fleet: its journal, its attempts and its batches."""
