"""Samplers, and what turns their draws into a posterior."""
