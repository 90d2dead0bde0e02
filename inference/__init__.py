"""From data to a posterior: the methods of inference, and what they share."""
