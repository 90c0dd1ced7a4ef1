"""What each program normally does: its objects, its children and its order of calls."""
