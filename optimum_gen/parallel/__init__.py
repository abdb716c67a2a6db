"""Several processes: launching them, joining them in a group, and dividing a model among them."""
