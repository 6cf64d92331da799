"""Shots, drawn from exact values."""
