"""Thin adapters. Each imports its host only when it is used."""
