"""From weights to the codes and scales of the packed format."""
