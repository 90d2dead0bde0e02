"""From the user's tables to the standardised problem that every method works on."""
