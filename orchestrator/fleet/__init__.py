"""What the user declares: the fleet, its subsets, its settings and its code."""
