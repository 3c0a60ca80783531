"""Driving a booted guest through its agent."""
