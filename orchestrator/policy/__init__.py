"""What to do with a subset, as pure functions of what the store holds. `plan`, the loop and the lanes share them."""
