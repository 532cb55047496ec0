"""What people read of a fleet: its status, its winners and its report."""
