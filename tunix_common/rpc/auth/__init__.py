"""Tokens and TLS: who may call a service, and how a client learns that it was refused."""
